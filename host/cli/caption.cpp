#include <gesso/log.h>

#include <iostream>

#include "cli/commands.h"
#include "data/caption_edits.h"
#include "data/caption_fill.h"
#include "util/signals.h"
#include "util/text.h"

namespace gesso {
namespace {

std::vector<Dataset> datasets_in(const fs::path& config, Catalog& catalog) {
  Arguments only_config;
  only_config.config = config;
  return config_from(only_config, catalog, Need::settings).data;
}

/// A config's, or a folder's. Where captions are, and in what encoding, only a config can say.
std::vector<Dataset> datasets_for(const fs::path& given, Catalog& catalog) {
  const fs::path path = resolve(fs::current_path(), given);
  if (fs::is_regular_file(path) && path.extension() == ".toml") {
    std::vector<Dataset> all = datasets_in(path, catalog);
    if (all.empty()) fail(path.string(), " has no [[data]]. Add it, or name the folder of images.");
    return all;
  }
  if (!fs::is_directory(path)) fail(path.string(), " is not a folder. Name the folder of images, or a config.");
  try {
    for (const Dataset& dataset :
         fs::exists("gesso.toml") ? datasets_in("gesso.toml", catalog) : std::vector<Dataset>()) {
      if (fs::weakly_canonical(dataset.path) == fs::canonical(path)) return {dataset};
    }
  } catch (const Error& error) {
    log::warn(concat("Any caption settings in gesso.toml are passed over. ", error.what()));
  }
  return {{.key = "data", .path = path}};
}

void report(const FillCounts& counts) {
  std::cout << "Wrote " << counted(counts.written, "caption") << ", and kept " << counts.kept << ".\n" << std::flush;
  if (counts.empty > 0)
    log::info(concat("Empty captions are kept too (", counts.empty, "). Delete a file or a row to have it filled."));
}

void fill(const Arguments& arguments, const std::vector<Dataset>& datasets) {
  VisionServer server(arguments.endpoint, arguments.vision_model, arguments.prompt);
  FillCounts counts;
  try {
    fill_captions(datasets, server, counts);
  } catch (const Stopped&) {
    report(counts);
    log::info("Stopped. Run the command again to go on.");
    throw;
  } catch (const Error&) {
    if (counts.written > 0) report(counts);
    throw;
  }
  report(counts);
  if (!counts.failed.empty()) {
    fail(counted(std::ssize(counts.failed), "image"), " got no caption: ", join_some(counts.failed, 10),
         ". Run the command again to ask for only those.");
  }
}

}  // namespace

void caption_command(const Arguments& arguments, Catalog& catalog) {
  if (!arguments.undo && !arguments.replace && arguments.endpoint.empty())
    fail("Say what to do: --endpoint URL --model NAME, --replace OLD --with NEW, or --undo.");
  const std::vector<Dataset> datasets = datasets_for(arguments.folder, catalog);
  catch_stop_signals();
  if (arguments.undo) {
    std::cout << CaptionHistory(datasets).undo() << '\n';
  } else if (arguments.replace) {
    std::cout << replace_in_captions(datasets, *arguments.replace, arguments.replacement.value_or("")) << '\n';
  } else {
    fill(arguments, datasets);
  }
}

}  // namespace gesso
