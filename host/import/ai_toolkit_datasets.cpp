// ai-toolkit's datasets.

#include "import/ai_toolkit.h"
#include "import/tasks.h"
#include "util/text.h"

namespace gesso::import {
namespace {

constexpr size_t most_resolutions = 200;

/// What holds for the datasets together.
struct Shared {
  const Keys& args;
  bool caches_captions = false;
  bool all_flip = true;
};

void import_trigger(Import& out, const std::string& data, const Keys& keys, const Setting& common) {
  const Setting own = keys["trigger_word"];
  const bool is_new = out.count_of("embeddings") > 0;
  const Setting trigger = own.has_value() && !is_new ? own : common;
  if (!trigger.has_value()) return;
  if (keys["is_reg"].flag()) return trigger.not_needed("prior preservation images do not get it");
  out.set(data + "trigger", trigger.text(), trigger, "Gesso puts a comma after it");
  out.set(data + "captions.trigger_anywhere", true, trigger);
  if (!own.has_value() || !common.has_value()) return;
  if (own.text() == common.text()) return own.not_needed("it is the same for all datasets");
  is_new ? own.unsupported(one_trigger)
         : common.unsupported("a dataset with a trigger_word of its own gets only that, where ai-toolkit adds both");
}

void import_captions(Import& out, const std::string& data, const Keys& keys, const Shared& shared) {
  const Setting common = common_trigger(out, shared.args);
  const Setting extension = keys["caption_type caption_ext"];
  out.set(data + "captions.table", "none", extension);
  if (const Setting unload = shared.args["train.unload_text_encoder"]; unload.flag() && !shared.caches_captions) {
    out.set(data + "captions.extension", "none", unload, "ai-toolkit then trains on the trigger word alone");
    out.set(data + "captions.missing", "empty", unload);
    if (!keys["is_reg"].flag()) out.copy(data + "trigger", common);
    return keys.dismiss_own("trigger_word default_caption caption_dropout_rate *token*", "no caption is read");
  }
  import_trigger(out, data, keys, common);
  out.set(data + "captions.extension", (extension.text().starts_with('.') ? "" : ".") + extension.text(), extension);
  if (const Setting fallback = keys["default_caption"]; fallback.has_value()) {
    const Setting trigger = keys["trigger_word"].has_value() ? keys["trigger_word"] : common;
    out.set(data + "captions.fallback", with_trigger_word(fallback, trigger), fallback);
  } else {
    out.set(data + "captions.missing", "empty", fallback);
  }
  const Setting dropout = keys["caption_dropout_rate"];
  out.copy_if_on(data + "captions.dropout", dropout);
  if (dropout.is_on() && common.has_value() && !keys["is_reg"].flag())
    dropout.settle(Fate::carried, "a dropped caption is empty, where ai-toolkit leaves the trigger word");
  out.copy_if_on(data + "captions.tag_dropout", keys["token_dropout_rate"]);
  out.copy_if_on(data + "captions.shuffle", keys["shuffle_tokens"]);
  out.copy_if_on(data + "captions.keep", keys["keep_tokens"]);
  if (keys["shuffle_tokens"].flag())
    keys["shuffle_tokens"].settle(Fate::carried,
                                  "the trigger and the kept tags stay in front, where ai-toolkit moves all");
}

void import_masks(Import& out, const std::string& data, const Keys& keys) {
  const Setting alpha = keys["alpha_mask"];
  const Setting source = alpha.flag() ? alpha : keys["mask_path"];
  const Setting least = keys["mask_min_value"];
  if (!source.has_value()) return keys.dismiss_own("mask_min_value invert_mask", "this dataset has no masks");
  if (alpha.flag()) keys.dismiss_own("mask_path", "alpha_mask takes its place");
  if (keys["invert_mask"].flag()) {
    for (const Setting& setting : {source, keys["invert_mask"]})
      setting.unsupported("Gesso cannot invert masks, so whole images are trained; invert them, and set data.masks");
    return least.not_needed("its masks are left out");
  }
  alpha.flag() ? out.copy(data + "alpha_mask", alpha) : out.copy_path(data + "masks", source);
  source.settle(Fate::carried, "ai-toolkit also divides the loss by the mask's mean, and Gesso does not");
  if (out.value("objective.unmasked_weight").is_null()) out.copy("objective.unmasked_weight", least);
  out.value("objective.unmasked_weight") == least.number()
      ? Import::credit("objective.unmasked_weight", least)
      : least.unsupported("Gesso has one such weight, and takes that of the first dataset with masks");
}

void import_inputs(Import& out, const std::string& data, const Keys& keys) {
  for (const char* name : {"control_path_1", "control_path_2", "control_path_3"}) add_inputs(out, data, keys[name]);
  out.value(data + "inputs").is_null() ? add_inputs(out, data, keys["control_path"])
                                       : keys["control_path"].not_needed("the numbered ones take its place");
}

/// ai-toolkit enlarges an image to fill a square, and never to fill a bucket.
void import_shape(Import& out, const std::string& data, const Keys& keys) {
  const Setting buckets = keys["buckets"];
  const Setting square = keys["square_crop"];
  if (buckets.flag() && !square.flag()) {
    if (buckets.stated()) out.copy(data + "buckets", buckets);
    return out.set(data + "upscale", false, keys["resolution"]);
  }
  out.set(data + "buckets", false, buckets.flag() ? square : buckets);
  (buckets.flag() ? buckets : square).not_needed("every image is cropped to a square");
}

void import_images(Import& out, const std::string& data, const Keys& keys, const Shared& shared) {
  if (const Setting path = keys["dataset_path folder_path"]; matches("*.json", path.text())) {
    path.unsupported("Gesso reads folders; set " + data + "path, and captions.table for a CSV or JSONL table");
  } else {
    out.copy_path(data + "path", path);
  }
  const Setting repeats = keys["num_repeats"];
  const Setting flip = keys["flip_x"];
  // The length is in steps, so only the datasets' shares count.
  const bool doubles = flip.flag() && !shared.all_flip;
  out.set(data + "repeats", std::clamp<int64_t>(repeats.integer(), 1, 1'000'000) * (doubles ? 2 : 1), repeats,
          doubles ? "twice that, since flip_x adds a mirrored copy of each image" : "");
  out.set(data + "numbered_folders", false, repeats);
  out.copy_if_on(data + "flip", flip);
  out.copy_if_on(data + "regularize", keys["is_reg"]);
  if (keys["loss_multiplier"].stated()) out.copy(data + "weight", keys["loss_multiplier"]);
  if (keys["random_crop"].flag()) out.set(data + "crop", "random", keys["random_crop"]);
  if (keys["batch_size"].has_value() && keys["batch_size"].integer() == out.value("train.batch_size"))
    keys["batch_size"].not_needed("it is the same as train.batch_size");
}

}  // namespace

void import_ai_toolkit_datasets(Import& out, const Keys& args, const Json& datasets) {
  if (!datasets.is_array() && !datasets.is_null()) fail("datasets should be a list, with a - before each entry.");
  Shared shared{.args = args, .caches_captions = args["train.cache_text_embeddings"].flag()};
  const Keys defaults = out.defaults("dataset_defaults", "datasets.");
  std::vector<Keys> all;
  size_t resolutions = 0;
  for (const Json& entry : datasets) {
    const std::string scope = concat("datasets.", all.size(), ".");
    const Keys& keys = all.emplace_back(defaults.with(scope, dotted(entry)));
    refuse_for_ai_toolkit(out, entry, scope);
    shared.caches_captions = shared.caches_captions || keys["cache_text_embeddings"].flag();
    shared.all_flip = shared.all_flip && keys["flip_x"].flag();
    resolutions += keys["resolution"].numbers().size();
    if (resolutions > most_resolutions)
      fail("Its datasets have more than ", most_resolutions, " resolutions together. Join some.");
  }
  for (const Keys& keys : all) {
    const Setting resolution = keys["resolution"];
    // A resolution that is listed twice takes a second table.
    for (std::vector<double> sides = resolution.numbers(); !sides.empty();) {
      const std::string data = out.add_dataset();
      sides = set_resolutions(out, data, sides, resolution);
      import_shape(out, data, keys);
      import_images(out, data, keys, shared);
      import_captions(out, data, keys, shared);
      import_masks(out, data, keys);
      import_inputs(out, data, keys);
    }
    settle_ai_toolkit(out, keys);
  }
}

}  // namespace gesso::import
