// SimpleTuner's multidatabackend.json.

#include <cmath>

#include "import/reading.h"
#include "import/simpletuner.h"
#include "import/tasks.h"
#include "util/text.h"

namespace gesso::import {
namespace {

constexpr const char* mask_types = "mask segmentation";

/// A dataset_type; or "conditioning", which any dataset with a conditioning_type is; or "disabled".
std::string kind_of(const Keys& keys) {
  if (keys["disabled"].flag() || keys["disable"].flag()) return "disabled";
  return keys["conditioning_type"].has_value() ? "conditioning" : keys["dataset_type"].word();
}

/// If the rules have a refusal under that name.
void refuse_if_listed(const Import& out, const std::string& name, const Setting& sign) {
  const std::string refusal = out.rules()["dataset_refusals"].value(name, "");
  if (!refusal.empty()) fail(refusal, " That is what ", sign.key().label(), " asks for.");
}

void import_minimum(Import& out, const std::string& data, const Keys& keys) {
  constexpr double most_megapixels = 5;
  const Setting minimum = keys["minimum_image_size"];
  const std::string unit = keys["resolution_type"].word();
  const double size = minimum.number();
  if (size <= 0) return;
  if (size > 1e5) minimum.reject("the side of an image");
  if (unit == "pixel") return out.set(data + "min_side", std::llround(std::ceil(size)), minimum);
  if (unit == "area" && size > most_megapixels) minimum.reject("megapixels, 5 at most, since resolution_type is area");
  // Under pixel_area, SimpleTuner takes only a dataset's own value for a side.
  const bool in_megapixels = unit == "area" || (minimum.key().scope.empty() && size <= most_megapixels);
  double side = size;
  if (in_megapixels) {
    const double pixels = std::ceil(size * 1e6 - 1e-6);
    side = std::sqrt(pixels);
    if (side * side > pixels) side = std::nextafter(side, 0);  // an image of just that area stays
  }
  out.set(data + "min_resolution", side, minimum);
  if (keys["crop"].flag() && keys["crop_aspect"].word() == "square")
    out.set(data + "min_side", static_cast<int64_t>(side), minimum);
}

/// With both of these, a crop is cut from an image of target_downsample_size, and so shows only a part of it.
void import_zoom(const Keys& keys) {
  const Setting scaled = keys["target_downsample_size"];
  const Setting largest = keys["maximum_image_size"];
  const bool zooms = keys["crop"].flag() && largest.is_on() && scaled.number() > keys["resolution"].number();
  for (const Setting& setting : {scaled, largest}) {
    zooms ? setting.unsupported("Gesso scales each image to its bucket, and cuts no crop from a larger size")
          : setting.not_needed("each image is scaled to its bucket, as it is in Gesso");
  }
}

void import_size(Import& out, const std::string& data, const Keys& keys) {
  const Setting size = keys["resolution"];
  const Setting unit = keys["resolution_type"];
  if (!matches("pixel area pixel_area", unit.word()))
    unit.unsupported("SimpleTuner has no such unit; it is taken for pixel_area");
  if (size.number() <= 0 || size.number() > 1e5) size.reject("the side of an image, or its megapixels");
  import_minimum(out, data, keys);
  import_zoom(keys);
  const double side = unit.word() == "area" ? 64 * std::round(std::sqrt(size.number()) * 1000 / 64) : size.number();
  out.set(data + "resolution", std::llround(side), size);
  Import::credit(data + "resolution", unit);
  const Setting aspect = keys["crop_aspect"];
  const bool squares = keys["crop"].flag() && aspect.word() == "square";
  if (unit.word() == "pixel" && !squares)
    unit.unsupported(
        "Gesso's buckets have the area of a square of that side, where SimpleTuner's have that shorter side");
  if (!keys["crop"].flag()) return keys.dismiss_own("crop*", "images keep their aspect, as they do in Gesso's buckets");
  const Setting style = keys["crop_style"];
  out.set(data + "crop", style.word() == "random" ? "random" : "center", style);
  Import::credit(data + "crop", keys["crop"]);
  if (!matches("random center centre", style.word())) style.unsupported("Gesso crops to the centre, or at random");
  if (squares) return out.set(data + "buckets", false, aspect);
  matches("preserve closest", aspect.word()) ? aspect.not_needed("Gesso takes the nearest aspect")
                                             : aspect.unsupported("Gesso keeps each image's aspect");
}

void import_captions(Import& out, const std::string& data, const Keys& keys) {
  const Setting strategy = keys["caption_strategy"];
  const Setting prompt = keys["instance_prompt"];
  const Setting prepend = keys["prepend_instance_prompt"];
  const Setting only = keys["only_instance_prompt"];
  if (strategy.word() == "instanceprompt" || only.flag()) {
    out.set(data + "captions.extension", "none", strategy);
    if (only.flag()) Import::credit(data + "captions.extension", only);
    if (const Json& several = prompt.key().value; several.is_array() && several.size() > 1) {
      out.set(data + "captions.fallback", several[0], prompt);
      prompt.unsupported("Gesso gives every image the first of them");
    } else {
      out.copy(data + "captions.fallback", prompt);
    }
    prepend.not_needed("the instance prompt is every image's caption");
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
  if (prepend.flag() && prompt.has_value() && out.value(data + "captions.fallback").is_null()) {
    out.copy(data + "trigger", prompt);
    Import::credit(data + "trigger", prepend);
    prepend.settle(Fate::carried, "Gesso puts a comma after it, where SimpleTuner puts only a space");
  }
  prompt.not_needed("this caption_strategy does not read it");
  out.copy_if_on(data + "captions.dropout", keys["caption_dropout_probability"]);
  if (keys["caption_shuffle.enable"].flag()) {
    out.copy(data + "captions.shuffle", keys["caption_shuffle.enable"]);
    out.copy_if_on(data + "captions.keep", keys["caption_shuffle.position_start"]);
  } else {
    keys.dismiss_own("caption_shuffle.*", "captions are not shuffled");
  }
}

void import_mask(Import& out, const std::string& data, const Keys& keys, const Keys& masks) {
  const Setting link = keys["conditioning_data"];
  const Setting type = masks["conditioning_type"];
  const Setting folder = masks["instance_data_dir instance_data_root"];
  const Setting share = keys["masked_loss_probability"];
  const bool is_segmentation = type.word() == "segmentation";
  if (is_segmentation && share.has_value() && share.number() <= 0) {
    link.not_needed("masked_loss_probability is 0");
    return masks.dismiss_own("*", "masked_loss_probability is 0");
  }
  if (masks["type"].word() != "local" || !folder.has_value())
    return link.unsupported("no image is masked, since Gesso reads masks from a folder; set " + data + "masks");
  if (!out.value(data + "masks").is_null()) return link.unsupported("Gesso takes only the first folder of masks");
  out.copy_path(data + "masks", folder);
  for (const Setting& setting : {link, type}) Import::credit(data + "masks", setting);
  if (is_segmentation)
    type.unsupported("Gesso weighs the loss by a mask's brightness; make all that is not black white");
  masks.dismiss_own("*", "masks are cut as their images are");
}

void import_inputs(Import& out, const std::string& data, const Keys& keys, const Keys& inputs) {
  const Setting link = keys["conditioning_data"];
  const Setting folder = inputs["instance_data_dir instance_data_root"];
  const Setting sampling = keys["conditioning_multidataset_sampling"];
  if (!out.model().contains("inputs")) refuse_if_listed(out, "control_pictures", link);
  if (!out.value(data + "inputs").is_null() && sampling.word() != "combined")
    return sampling.unsupported("SimpleTuner draws one conditioning dataset for each use, and Gesso takes the first");
  if (inputs["type"].word() != "local" || !folder.has_value()) {
    out.require(data + "inputs", Json::array({"INPUTS"}));
    return link.unsupported("Gesso reads input images from folders; download them, and set " + data + "inputs");
  }
  add_inputs(out, data, folder);
  for (const Setting& setting : {link, inputs["conditioning_type"], inputs["dataset_type"]})
    Import::credit(data + "inputs", setting);
  inputs.dismiss_own("*", "an input is cut as its image is, or at another shape has a bucket of its own");
}

/// Other datasets that conditioning_data names, and images that SimpleTuner generates.
void import_conditioning(Import& out, const std::string& data, const Keys& keys, const std::vector<Keys>& all) {
  const auto as_list = [](const Setting& one) {
    return one.key().value.is_array() ? one.key().value : Json::array({one.key().value});
  };
  if (const Setting link = keys["conditioning_data"]; link.has_value()) {
    for (const Json& id : as_list(link)) {
      const auto found = std::ranges::find_if(
          all, [&](const Keys& other) { return other["id"].key().value == id && kind_of(other) == "conditioning"; });
      if (found == all.end()) link.reject("the id of a conditioning dataset that is not disabled");
      matches(mask_types, (*found)["conditioning_type"].word()) ? import_mask(out, data, keys, *found)
                                                                : import_inputs(out, data, keys, *found);
    }
  }
  for (const Setting& generated : keys.own()) {
    if (generated.key().name != "conditioning" || !generated.has_value()) continue;
    for (const Json& one : as_list(generated)) {
      if (matches(mask_types, one.value("conditioning_type", ""))) continue;
      if (!out.model().contains("inputs")) refuse_if_listed(out, "control_pictures", generated);
      generated.unsupported("Gesso makes no input images; set " + data + "inputs to those that SimpleTuner made");
      out.require(data + "inputs", Json::array({"INPUTS"}));
    }
    generated.unsupported("no image is masked, since Gesso makes no masks; set " + data + "masks");
  }
}

void add_dataset(Import& out, const Keys& keys, const std::vector<Keys>& all) {
  if (const Setting strength = keys["slider_strength"]; strength.has_value() && strength.number() != 1)
    refuse_if_listed(out, "sliders", strength);
  const std::string data = out.add_dataset();
  if (const Setting type = keys["type"]; type.word() != "local")
    type.unsupported("Gesso reads folders; download the images, and set " + data + "path");
  out.copy_path(data + "path", keys["instance_data_dir instance_data_root"]);
  out.set(data + "repeats", keys["repeats"].integer() + 1, keys["repeats"],
          "SimpleTuner counts the passes after the first");
  out.set(data + "numbered_folders", false, keys["repeats"]);
  const Setting regularize = keys["is_regularisation_data is_regularization_data"];
  out.copy_if_on(data + "regularize", regularize);
  if (regularize.is_on() && out.value("adapter.name") != "none")
    regularize.unsupported("Gesso trains on these images, where SimpleTuner trains on the base model's predictions");
  import_size(out, data, keys);
  import_captions(out, data, keys);
  import_conditioning(out, data, keys, all);
}

/// The keys of a dataset that is not trained on.
void leave_out(const Import& out, const Keys& keys) {
  const std::string kind = kind_of(keys);
  const Setting type = keys["conditioning_type"].has_value() ? keys["conditioning_type"] : keys["dataset_type"];
  if (kind == "disabled") return keys.dismiss_own("*", "this dataset is disabled");
  if (kind == "image") {
    Import::credit("data", keys["probability"]);
    keys["probability"].settle(Fate::carried, "at 0 this dataset is never drawn from, so it is left out");
  } else if (matches("*_embeds", kind)) {
    if (const Setting filter = keys["caption_filter_list"]; filter.has_value())
      filter.unsupported("Gesso does not filter captions; edit them");
    return keys.dismiss_own("*", "Gesso keeps its own cache");
  } else if (kind == "eval") {
    type.unsupported("it is left out, and never trained on; data.holdout measures some of a dataset's own images");
  } else if (kind == "conditioning") {
    if (type.key().fate == Fate::open)
      type.unsupported("these images are left out, since no dataset that is trained takes them");
  } else {
    refuse_if_listed(out, kind, type);
    type.reject("a dataset_type of SimpleTuner's, such as image");
  }
  keys.dismiss_own("*", "this dataset is left out");
}

/// Inner tables become dotted keys, but for the one that may also be a list.
Json flattened(const Json& entry) {
  Json copy = entry;
  if (copy.contains("conditioning") && copy["conditioning"].is_object() && !copy["conditioning"].empty())
    copy["conditioning"] = Json::array({entry["conditioning"]});
  return dotted(copy);
}

}  // namespace

void import_simpletuner_datasets(Import& out, const Keys& args, Json backends) {
  if (const auto file = out.side_file(args["data_backend_config"], "data")) backends = read_settings(*file);
  const Keys shared = out.defaults("dataset_defaults").with_keys_of(args, out.rules()["shared_with_datasets"]);
  if (backends.is_null()) return add_dataset(out, shared.with("", Json()), {});
  if (!backends.is_array()) fail("The file that data_backend_config names should hold a list of datasets.");
  std::vector<Keys> all;
  for (const Json& entry : backends) all.push_back(shared.with(concat("datasets.", all.size(), "."), flattened(entry)));
  const auto is_trained = [](const Keys& keys) {
    return kind_of(keys) == "image" && (!keys["probability"].has_value() || keys["probability"].number() > 0);
  };
  for (const Keys& keys : all) {
    if (is_trained(keys)) add_dataset(out, keys, all);
  }
  for (const Keys& keys : all) {
    if (!is_trained(keys)) leave_out(out, keys);
  }
}

}  // namespace gesso::import
