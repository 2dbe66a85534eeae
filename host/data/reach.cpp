#include "data/reach.h"

#include <gesso/error.h>
#include <gesso/log.h>

#include "data/caption_sources.h"
#include "data/numbered_folders.h"

namespace gesso {

Dataset as_laid_out(Dataset dataset) {
  if (!dataset.only_numbered || !fs::is_directory(dataset.path) || has_numbered_folders(dataset.path)) return dataset;
  log::warn(concat(dataset.key, ".subfolders is \"numbered\", but ", dataset.path.string(),
                   " has no folder such as 10_name, so it is taken as false."));
  dataset.only_numbered = dataset.subfolders = false;
  return dataset;
}

std::string out_of_reach(const Dataset& dataset, const ListedFile& file) {
  const bool at_top = file.name.find('/') == std::string::npos;
  if (dataset.only_numbered) return at_top && holds_captions(dataset, file) ? "" : outside_numbered_folders(file.name);
  return dataset.subfolders || at_top ? "" : "in a subfolder, and subfolders is false";
}

}  // namespace gesso
