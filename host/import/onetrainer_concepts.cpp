// OneTrainer's datasets.

#include <cmath>

#include "files/text_file.h"
#include "import/onetrainer.h"
#include "util/text.h"

namespace gesso::import {
namespace {

void import_resolution(Import& out, const std::string& data, const Setting& size) {
  const bool several = size.text().find(',') != std::string::npos;
  out.set(data + "resolution", several ? std::llround(std::ranges::max(size.numbers())) : side_of_area(size), size);
  if (several) size.unsupported("Gesso takes the largest; for the others, repeat the [[data]] table");
}

void import_captions(Import& out, const std::string& data, const Keys& args, const Keys& keys) {
  const Setting source = keys["text.prompt_source"];
  out.set(data + "captions.extension", source.word() == "sample" ? ".txt" : "none", source);
  out.set(data + "captions.lines", "alternatives", source);
  if (source.word() != "concept") {
    out.set(data + "captions.missing", source.word() == "filename" ? "filename" : "empty", source);
  } else if (const auto file = out.side_file(keys["text.prompt_path"], data + "captions.fallback")) {
    out.set(data + "captions.fallback", join(split(read_text(*file), "\n"), "\n"), keys["text.prompt_path"]);
  }
  out.copy_if_on(data + "captions.shuffle", keys["text.enable_tag_shuffling"]);
  const bool drops = keys["text.tag_dropout_enable"].flag();
  if (drops) {
    out.copy(data + "captions.tag_dropout", keys["text.tag_dropout_probability"]);
    Import::credit(data + "captions.tag_dropout", keys["text.tag_dropout_enable"]);
    if (keys["text.tag_dropout_mode"].word() != "random")
      keys["text.tag_dropout_mode"].unsupported("Gesso drops each tag on its own");
  }
  if (drops || keys["text.enable_tag_shuffling"].flag()) out.copy(data + "captions.keep", keys["text.keep_tags_count"]);
  out.copy_if_on(data + "captions.dropout", args["text_encoder.dropout_probability"]);
}

void add_concept(Import& out, const Keys& args, const Keys& keys) {
  const std::string data = out.add_dataset();
  out.copy_path(data + "path", keys["path"]);
  out.copy(data + "subfolders", keys["include_subdirectories"]);
  const Setting overrides = keys["image.enable_resolution_override"];
  import_resolution(out, data, overrides.flag() ? keys["image.resolution_override"] : args["resolution"]);
  if (overrides.flag()) Import::credit(data + "resolution", overrides);
  if (!args["aspect_ratio_bucketing"].flag())
    args["aspect_ratio_bucketing"].unsupported("Gesso keeps each picture's aspect");

  const Setting balancing = keys["balancing"];
  const bool repeats = keys["balancing_strategy"].word() == "repeats";
  out.set(data + "repeats", repeats ? std::max(1LL, std::llround(balancing.number())) : 1, balancing);
  out.set(data + "numbered_folders", false, balancing);
  if (!repeats || out.value(data + "repeats") != balancing.number())
    balancing.unsupported("Gesso repeats each picture a whole number of times");
  if (keys["loss_weight"].number() != 1) out.copy(data + "weight", keys["loss_weight"]);
  out.set(data + "crop", keys["image.enable_crop_jitter"].flag() ? "random" : "center",
          keys["image.enable_crop_jitter"]);
  out.copy_if_on(data + "flip", keys["image.enable_random_flip"]);
  if (args["masked_training"].flag() && keys["path"].has_value())
    out.set(data + "masks", out.value(data + "path"), args["masked_training"]);
  import_captions(out, data, args, keys);
}

}  // namespace

void import_onetrainer_concepts(Import& out, const Keys& args, const Json& concepts) {
  bool any = false;
  for (int64_t index = 0; Json entry : concepts) {
    if (entry.contains("concept_stats")) entry["concept_stats"] = true;
    const Keys keys = out.defaults("concept_defaults").with(concat("concepts.", index++, "."), dotted(entry));
    const bool standard = keys["type"].word() == "standard";
    if (keys["enabled"].flag() && standard) {
      add_concept(out, args, keys);
      any = true;
      continue;
    }
    if (keys["enabled"].flag())
      keys["type"].unsupported("this concept is left out; see data.holdout and data.regularize");
    keys.dismiss_own("*", "this concept is not trained on");
  }
  if (!any) add_concept(out, args, out.defaults("concept_defaults"));
}

}  // namespace gesso::import
