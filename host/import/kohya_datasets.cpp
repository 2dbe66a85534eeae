// kohya's folders, and its dataset TOML.

#include <set>

#include "data/manifest.h"
#include "import/kohya.h"
#include "import/reading.h"
#include "util/text.h"

namespace gesso::import {
namespace {

void import_captions(Import& out, const std::string& data, const Keys& keys) {
  const Setting extension = keys["caption_extention caption_extension"];
  if (extension.stated()) {
    out.copy(data + "captions.extension", extension);
  } else {
    out.set(data + "captions.extension", "auto", extension,
            "kohya reads only .caption files, and Gesso reads .txt too");
  }
  const Setting wildcards = keys["enable_wildcard"];
  out.set(data + "captions.lines", wildcards.flag() ? "alternatives" : "first", wildcards);
  if (wildcards.flag()) wildcards.unsupported("each use takes one line, but {a|b} stays as it is written");
  out.copy(data + "captions.shuffle", keys["shuffle_caption"]);
  out.copy_if_on(data + "captions.keep", keys["keep_tokens"]);
  out.copy_if_on(data + "captions.dropout", keys["caption_dropout_rate"]);
  out.copy_if_on(data + "captions.tag_dropout", keys["caption_tag_dropout_rate"]);
  out.copy(data + "trigger", keys["caption_prefix"]);
  out.copy(data + "captions.fallback", keys["class_tokens"]);
}

std::string add_subset(Import& out, const Keys& keys) {
  const std::string data = out.add_dataset();
  if (const Setting size = keys["resolution max_resolution"]; size.has_value())
    out.set(data + "resolution", side_of_area(size), size);
  const Setting buckets = keys["enable_bucket"];
  buckets.flag() ? buckets.not_needed("Gesso always sorts pictures into buckets")
                 : buckets.unsupported("Gesso keeps each picture's aspect, where kohya crops all to one size");
  out.set(data + "upscale", !(buckets.flag() && keys["bucket_no_upscale"].flag()), keys["bucket_no_upscale"]);
  if (keys["random_crop"].flag()) out.set(data + "crop", "random", keys["random_crop"]);
  out.copy_if_on(data + "flip", keys["flip_aug"]);
  out.copy_if_on(data + "holdout", keys["validation_split"]);
  out.copy_if_on(data + "alpha_mask", keys["alpha_mask"]);
  if (!keys["alpha_mask"].flag()) out.copy_path(data + "masks", keys["conditioning_data_dir"]);
  import_captions(out, data, keys);
  return data;
}

/// kohya passes over all in the folder but its numbered subfolders. Nothing if there is no more than those.
std::set<fs::path> numbered_among_others(const fs::path& folder) {
  std::set<fs::path> numbered;
  bool has_others = false;
  std::error_code absent;
  for (const fs::path& entry : fs::directory_iterator(folder, absent)) {
    if (const auto number = leading_number(entry.filename()); number && fs::is_directory(entry)) {
      if (*number > 0) numbered.insert(entry);
    } else {
      has_others = true;
    }
  }
  return has_others ? numbered : std::set<fs::path>();
}

void import_folders(Import& out, const Keys& args, const Setting& parent, bool regularize) {
  if (!parent.has_value()) return;
  const std::set<fs::path> numbered = numbered_among_others(out.find(parent.text()).value_or(""));
  for (const fs::path& folder : numbered.empty() ? std::set<fs::path>{parent.text()} : numbered) {
    parent.key().value = folder.string();
    const std::string data = add_subset(out, args);
    out.copy_path(data + "path", parent);
    out.set(data + "captions.missing", "folder", parent);
    if (regularize) out.set(data + "regularize", true, parent);
  }
}

Json without(Json table, const char* key) {
  if (table.is_object()) table.erase(key);
  return table;
}

void import_subsets(Import& out, const Keys& args, const Json& file) {
  out.defaults("").with("", without(without(file, "general"), "datasets"));
  const Keys general = args.with("general.", file.value("general", Json()));
  for (int64_t index = 0; const Json& entry : file.at("datasets")) {
    const std::string scope = concat("datasets.", index++, ".");
    const Keys dataset = general.with(scope, without(entry, "subsets"));
    if (const Setting batch = dataset["batch_size"]; batch.has_value()) {
      index == 1 || out.value("train.batch_size") == batch.integer()
          ? out.copy("train.batch_size", batch)
          : batch.unsupported("Gesso has one batch size, and takes the first dataset's");
    }
    for (int64_t number = 0; const Json& subset : entry.value("subsets", Json::array())) {
      const Keys keys = dataset.with(concat(scope, "subsets.", number++, "."), subset);
      if (keys["num_repeats"].integer() < 1) {
        keys.dismiss_own("*", "this subset has no repeats");
        continue;
      }
      const std::string data = add_subset(out, keys);
      out.copy_path(data + "path", keys["image_dir"]);
      out.set(data + "subfolders", false, keys["image_dir"]);
      out.copy(data + "repeats", keys["num_repeats"]);
      out.copy_if_on(data + "regularize", keys["is_reg"]);
    }
  }
}

}  // namespace

void import_kohya_datasets(Import& out, const Keys& args, Json datasets) {
  if (const auto file = out.side_file(args["dataset_config"], "data")) datasets = read_settings(*file);
  if (!datasets.is_null()) {
    args.dismiss("train_data_dir reg_data_dir in_json", "dataset_config takes its place");
    return import_subsets(out, args, datasets);
  }
  import_folders(out, args, args["train_data_dir image_folder"], false);
  if (out.value("data.0.path").is_null()) add_subset(out, args);
  import_folders(out, args, args["reg_data_dir"], true);
}

}  // namespace gesso::import
