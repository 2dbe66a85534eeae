// SimpleTuner's multidatabackend.json.

#include <cmath>

#include "import/reading.h"
#include "import/simpletuner.h"

namespace gesso::import {
namespace {

void import_size(Import& out, const std::string& data, const Keys& keys) {
  const Setting size = keys["resolution"];
  const Setting unit = keys["resolution_type"];
  const double side = unit.word() == "area" ? 64 * std::round(std::sqrt(size.number()) * 1000 / 64) : size.number();
  out.set(data + "resolution", std::llround(side), size);
  Import::credit(data + "resolution", unit);
  if (unit.word() == "pixel")
    unit.unsupported(
        "Gesso's buckets have the area of a square of that side, where SimpleTuner's have that shorter side");
  if (!keys["crop"].flag())
    return keys.dismiss_own("crop*", "pictures keep their aspect, as they do in Gesso's buckets");
  const Setting style = keys["crop_style"];
  out.set(data + "crop", style.word() == "random" ? "random" : "center", style);
  Import::credit(data + "crop", keys["crop"]);
  if (!matches("random center centre", style.word())) style.unsupported("Gesso crops to the centre, or at random");
  const Setting aspect = keys["crop_aspect"];
  matches("preserve closest", aspect.word()) ? aspect.not_needed("Gesso takes the nearest aspect")
                                             : aspect.unsupported("Gesso keeps each picture's aspect");
}

void import_captions(Import& out, const std::string& data, const Keys& keys) {
  const Setting strategy = keys["caption_strategy"];
  const Setting prompt = keys["instance_prompt"];
  if (strategy.word() == "instanceprompt" || keys["only_instance_prompt"].flag()) {
    out.set(data + "captions.extension", "none", strategy);
    out.copy(data + "captions.fallback", prompt);
    keys["only_instance_prompt"].not_needed("the instance prompt is every picture's caption");
  } else if (strategy.word() == "filename") {
    out.set(data + "captions.extension", "none", strategy);
    out.set(data + "captions.missing", "filename", strategy);
  } else {
    out.set(data + "captions.extension", ".txt", strategy);
    out.set(data + "captions.lines", keys["disable_multiline_split"].flag() ? "join" : "alternatives",
            keys["disable_multiline_split"]);
    if (strategy.word() != "textfile")
      strategy.unsupported("Gesso reads .txt files, or a CSV or JSONL table that captions.table names");
  }
  if (keys["prepend_instance_prompt"].flag() && prompt.has_value()) {
    out.copy(data + "trigger", prompt);
    Import::credit(data + "trigger", keys["prepend_instance_prompt"]);
  }
  prompt.not_needed("this caption_strategy does not read it");
  out.copy_if_on(data + "captions.dropout", keys["caption_dropout_probability"]);
  if (keys["caption_shuffle.enable"].flag()) {
    out.copy(data + "captions.shuffle", keys["caption_shuffle.enable"]);
    out.copy_if_on(data + "captions.keep", keys["caption_shuffle.position_start"]);
  }
}

void add_dataset(Import& out, const Keys& keys) {
  const std::string data = out.add_dataset();
  if (const Setting type = keys["type"]; type.word() != "local")
    type.unsupported("Gesso reads folders; download the pictures, and set " + data + "path");
  out.copy_path(data + "path", keys["instance_data_dir"]);
  out.set(data + "repeats", keys["repeats"].integer() + 1, keys["repeats"],
          "SimpleTuner counts the passes after the first");
  out.set(data + "numbered_folders", false, keys["repeats"]);
  out.copy_if_on(data + "regularize", keys["is_regularisation_data is_regularization_data"]);
  import_size(out, data, keys);
  import_captions(out, data, keys);
}

}  // namespace

void import_simpletuner_datasets(Import& out, const Keys& args, Json backends) {
  if (const auto file = out.side_file(args["data_backend_config"], "data")) backends = read_settings(*file);
  const Keys shared = out.defaults("dataset_defaults")
                          .with_keys_of(args, "resolution* caption_* *instance_prompt disable_multiline_split");
  if (backends.is_null()) return add_dataset(out, shared);
  if (!backends.is_array()) fail("The file that data_backend_config names should hold a list of datasets.");
  for (int64_t index = 0; const Json& entry : backends) {
    const Keys keys = shared.with(concat("datasets.", index++, "."), dotted(entry));
    const Setting kind = keys["dataset_type"];
    if (keys["disabled disable"].flag()) {
      keys.dismiss_own("*", "this dataset is disabled");
    } else if (kind.word() == "image") {
      add_dataset(out, keys);
    } else {
      if (!matches("*_embeds", kind.word()))
        kind.unsupported("Gesso trains on pictures alone, so this dataset is left out");
      keys.dismiss_own("*",
                       matches("*_embeds", kind.word()) ? "Gesso keeps its own cache" : "this dataset is left out");
    }
  }
}

}  // namespace gesso::import
