// kohya's folders, and its dataset TOML.

#include "import/kohya.h"
#include "import/reading.h"
#include "import/tasks.h"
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

/// The GUI has a choice in place of the two flags.
void import_templates(Import& out, const std::string& data, const Keys& keys) {
  for (const Setting& choice : {keys["use_style_template"], keys["use_object_template"], keys["template"]}) {
    const std::string kind = choice.key().name == "template" ? choice.word() : choice.key().name;
    if (choice.is_on() && matches("*object* *style*", kind))
      caption_by_templates(out, data, matches("*style*", kind), choice);
  }
}

/// The limits on the sides count only where they cut into Gesso's buckets, which run from half to twice the resolution.
void import_buckets(Import& out, const std::string& data, const Keys& keys) {
  const Setting size = keys["resolution max_resolution"];
  if (size.has_value()) out.set(data + "resolution", side_of_area(size), size);
  const Setting buckets = keys["enable_bucket"];
  copy_buckets(out, data, buckets, size);
  const bool upscale = !(buckets.flag() && keys["bucket_no_upscale"].flag());
  out.set(data + "upscale", upscale, keys["bucket_no_upscale"]);
  if (!buckets.flag() || !upscale || !size.has_value()) return;
  const auto side = static_cast<double>(side_of_area(size));
  const std::string difference = "Gesso's buckets have sides from half to twice the resolution";
  if (const Setting least = keys["min_bucket_reso"]; least.number() > side / 2) least.unsupported(difference);
  if (const Setting most = keys["max_bucket_reso"]; most.is_on() && most.number() < side * 2)
    most.unsupported(difference);
}

void import_masks(Import& out, const std::string& data, const Keys& keys) {
  const Setting masked = keys["masked_loss"];
  const Setting folder = keys["conditioning_data_dir"];
  const Setting alpha = keys["alpha_mask"];
  if (folder.has_value() && (masked.flag() || !masked.stated())) {
    out.copy_path(data + "masks", folder);
    alpha.not_needed("conditioning_data_dir takes its place");
    masked.flag() ? Import::credit(data + "masks", masked)
                  : folder.settle(Fate::carried, "read as masks, as masked_loss does");
    return;
  }
  folder.not_needed("masked_loss is off");
  out.copy_if_on(data + "alpha_mask", alpha);
  if (alpha.flag() && masked.flag()) Import::credit(data + "alpha_mask", masked);
}

std::string add_subset(Import& out, const Keys& keys) {
  const std::string data = out.add_dataset();
  import_buckets(out, data, keys);
  if (keys["random_crop"].flag()) out.set(data + "crop", "random", keys["random_crop"]);
  out.copy_if_on(data + "flip", keys["flip_aug"]);
  out.copy_if_on(data + "holdout", keys["validation_split"]);
  out.model().contains("inputs") ? add_inputs(out, data, keys["conditioning_data_dir"]) : import_masks(out, data, keys);
  import_captions(out, data, keys);
  if (out.count_of("embeddings") > 0) import_templates(out, data, keys);
  return data;
}

/// Whether a folder has files of its own, and no subfolder such as 10_name.
bool is_flat(const fs::path& folder) {
  bool has_files = false;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, absent)) {
    const std::string name = entry.path().filename();
    const bool is_folder = entry.is_directory(absent);
    if (is_folder && matches("[0-9]*", name)) return false;
    has_files = has_files || (!is_folder && !name.starts_with('.'));
  }
  return has_files;
}

void import_numbered(Import& out, const Keys& args, const Setting& parent, bool regularize) {
  if (!parent.has_value()) return;
  const std::string data = add_subset(out, args);
  out.copy_path(data + "path", parent);
  const bool flat = is_flat(out.find(parent.text()).value_or(""));
  out.set(data + "subfolders", flat ? Json(false) : Json("numbered"), parent);
  if (flat) {
    out.point_out(concat(parent.key().label(), " has no folder such as 10_name, so kohya finds no image there. ",
                         "Gesso takes those directly in it"));
  }
  if (out.value(data + "captions.fallback").is_null()) out.set(data + "captions.missing", "folder", parent);
  if (regularize) out.set(data + "regularize", true, parent);
  args["dataset_repeats"].not_needed("the folders' names give the repeats");
}

/// kohya's fine-tuning method: the images of one folder, whatever its name.
void import_listed(Import& out, const Keys& args, const Setting& folder) {
  const std::string data = add_subset(out, args);
  out.copy_path(data + "path", folder);
  if (folder.has_value()) out.set(data + "subfolders", false, folder);
  if (folder.has_value() || args["dataset_repeats"].stated())
    out.copy(data + "repeats", args["dataset_repeats num_repeats"]);
}

Json without(Json table, const char* key) {
  if (table.is_object()) table.erase(key);
  return table;
}

void import_subsets(Import& out, const Keys& args, const Json& file) {
  out.defaults("").with("dataset_config.", without(without(file, "general"), "datasets"));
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
      const Setting repeats = keys["num_repeats dataset_repeats"];
      if (repeats.integer() < 1) {
        keys.dismiss_own("*", "this subset has no repeats");
        continue;
      }
      const std::string data = add_subset(out, keys);
      out.copy_path(data + "path", keys["image_dir"]);
      out.set(data + "subfolders", false, keys["image_dir"]);
      out.copy(data + "repeats", repeats);
      out.copy_if_on(data + "regularize", keys["is_reg"]);
    }
  }
}

}  // namespace

void import_kohya_datasets(Import& out, const KohyaJob& job, Json datasets) {
  const Keys& args = job.args;
  if (const auto file = out.side_file(args["dataset_config"], "data")) datasets = read_settings(*file);
  const Setting folder = args["train_data_dir image_folder"];
  if (!datasets.is_null()) {
    args.dismiss("train_data_dir image_folder reg_data_dir in_json", "dataset_config takes its place");
    import_subsets(out, args, datasets);
  } else if (!folder.has_value() || folder.key().name == "image_folder" || args["in_json"].has_value() ||
             job.method == KohyaJob::controlnet) {
    import_listed(out, args, folder);
    if (folder.has_value()) args["reg_data_dir"].not_needed("kohya's fine-tuning method does not read it");
    if (!folder.has_value()) import_numbered(out, args, args["reg_data_dir"], true);
  } else {
    import_numbered(out, args, folder, false);
    import_numbered(out, args, args["reg_data_dir"], true);
  }
  if (const Setting masked = args["masked_loss"]; masked.flag() && masked.key().targets.empty()) {
    masked.unsupported("no mask was found, so whole images are trained");
    out.point_out(
        "masked_loss is on, but no mask was found: no dataset has conditioning_data_dir or alpha_mask. Set data.masks "
        "or data.alpha_mask");
  }
}

}  // namespace gesso::import
