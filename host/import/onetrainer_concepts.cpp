// OneTrainer's datasets.

#include <cmath>
#include <numeric>

#include "files/text_file.h"
#include "import/onetrainer.h"
#include "import/onetrainer_versions.h"
#include "util/text.h"

namespace gesso::import::onetrainer {
namespace {

void import_resolution(Import& out, const std::string& data, const Setting& size, const Setting& buckets) {
  out.copy(data + "buckets", buckets);
  if (size.text().find(',') != std::string::npos) {
    if (!set_resolutions(out, data, size.numbers(), size).empty()) size.unsupported("Gesso takes each of these once");
    return size.settle(Fate::carried, "OneTrainer draws one for each use of an image, and Gesso takes them in turn");
  }
  out.set(data + "resolution", side_of_area(size), size);
  const std::vector<double> sides = size.numbers();
  if (sides.size() == 1) return;
  const bool is_square = sides[0] == sides[1];
  out.set(data + "buckets", !is_square, size);
  if (!is_square)
    size.unsupported("OneTrainer crops every image to this shape, and Gesso keeps its aspect at the same area");
}

void import_tags(Import& out, const std::string& data, const Settings& keys) {
  out.copy_if_on(data + "captions.shuffle", keys["text.enable_tag_shuffling"]);
  const bool drops = keys["text.tag_dropout_enable"].flag();
  if (drops) {
    out.copy(data + "captions.tag_dropout", keys["text.tag_dropout_probability"]);
    Import::credit(data + "captions.tag_dropout", keys["text.tag_dropout_enable"]);
    if (keys["text.tag_dropout_mode"].word() != "random")
      keys["text.tag_dropout_mode"].unsupported("Gesso drops each tag on its own, and all equally often");
    if (keys["text.tag_dropout_special_tags_mode"].is_on())
      keys["text.tag_dropout_special_tags_mode"].unsupported("Gesso drops any tag after the first captions.keep");
  }
  drops || keys["text.enable_tag_shuffling"].flag()
      ? out.copy(data + "captions.keep", keys["text.keep_tags_count"])
      : keys.dismiss("text.tag_delimiter", "tags are neither shuffled nor dropped");
}

void import_caption_dropout(Import& out, const std::string& data, const Settings& args) {
  const Setting first = args["text_encoder.dropout_probability"];
  if (first.is_on()) {
    out.set(data + "captions.dropout", first.number(), first,
            "Gesso encodes an empty caption, where OneTrainer zeroes each encoder's output on its own");
  }
  for (const std::string& encoder : split(out.model()["encoders"].get<std::string>(), " ")) {
    const Setting own = args[encoder + ".dropout_probability"];
    if (own.number() != first.number()) {
      own.unsupported("Gesso drops whole captions, at the first encoder's rate");
    } else if (own.is_on()) {
      Import::credit(data + "captions.dropout", own);
    }
  }
}

void import_captions(Import& out, const std::string& data, const Settings& keys) {
  const Setting source = keys["text.prompt_source"];
  out.set(data + "captions.extension", matches("concept filename", source.word()) ? "none" : ".txt", source);
  out.set(data + "captions.lines", "alternatives", source);
  if (source.word() != "concept") {
    out.set(data + "captions.missing", source.word() == "filename" ? "filename" : "empty", source);
  } else if (const auto file = out.side_file(keys["text.prompt_path"], data + "captions.fallback")) {
    out.set(data + "captions.fallback", join(split(read_text(*file), "\n"), "\n"), keys["text.prompt_path"]);
  }
  import_tags(out, data, keys);
}

void import_repeats(Import& out, const std::string& data, const Settings& keys) {
  const Setting balancing = keys["balancing"];
  const Setting strategy = keys["balancing_strategy"];
  if (!matches("repeats samples", strategy.word())) strategy.reject("REPEATS or SAMPLES");
  const bool repeats = strategy.word() == "repeats";
  out.set(data + "repeats", repeats ? std::max(1LL, std::llround(balancing.number())) : 1, balancing);
  out.set(data + "numbered_folders", false, balancing);
  if (!repeats) {
    for (const Setting& setting : {balancing, strategy})
      setting.unsupported("Gesso draws no set number of images, and uses each once in an epoch");
  } else if (out.value(data + "repeats") != balancing.number()) {
    balancing.unsupported("Gesso repeats each image a whole number of times, and at least once");
  }
}

/// They lie beside the images, as NAME-masklabel.png.
void import_masks(Import& out, const std::string& data, const Setting& masked) {
  const bool inpaints = out.model().contains("inpaints");
  const Json folder = out.value(data + "path");
  if (!masked.flag()) {
    if (inpaints) masked.unsupported("without it OneTrainer masks whole images, and Gesso draws random masks");
    return;
  }
  if (folder.is_null()) return masked.unsupported("no folder of images is known; set data.masks to data.path");
  out.set(data + "masks", folder, masked);
  if (inpaints) out.set(data + "inpaint_masks", folder, masked);
}

void add_concept(Import& out, const Settings& args, const Settings& keys) {
  const std::string data = out.add_dataset();
  out.copy_path(data + "path", keys["path"]);
  out.copy(data + "subfolders", keys["include_subdirectories"]);
  const Setting overrides = keys["image.enable_resolution_override"];
  import_resolution(out, data, overrides.flag() ? keys["image.resolution_override"] : args["resolution"],
                    args["aspect_ratio_bucketing"]);
  if (overrides.flag()) Import::credit(data + "resolution", overrides);
  import_repeats(out, data, keys);
  if (keys["loss_weight"].number() != 1) out.copy(data + "weight", keys["loss_weight"]);
  out.set(data + "crop", keys["image.enable_crop_jitter"].flag() ? "random" : "center",
          keys["image.enable_crop_jitter"]);
  out.copy_if_on(data + "flip", keys["image.enable_random_flip"]);
  import_masks(out, data, args["masked_training"]);
  import_captions(out, data, keys);
  import_caption_dropout(out, data, args);
}

bool is_trained(const Import& out, const Settings& keys) {
  if (!keys["enabled"].flag() || !keys["balancing"].is_on()) return false;
  const Setting type = keys["type"];
  if (type.word() == "standard") return true;
  const Json& others = out.rules()["concept_types"];
  if (!others.contains(type.word())) type.reject("STANDARD, VALIDATION or PRIOR_PREDICTION");
  type.unsupported(others[type.word()]);
  return false;
}

/// An epoch of OneTrainer's has each image at one of its resolutions, and one of Gesso's at all. So that is as long as
/// the fewest of OneTrainer's in which every concept's share comes out whole. `balancings` are the datasets'.
int64_t spread_repeats(Import& out, const std::vector<Setting>& balancings) {
  const auto count = [&](size_t i) {
    return static_cast<int64_t>(out.value(concat("data.", i, ".resolution")).size());
  };
  const auto key = [](size_t i) { return concat("data.", i, ".repeats"); };
  int64_t epochs = 1;
  for (size_t i = 0; i < balancings.size(); ++i)
    epochs = std::lcm(epochs, count(i) / std::gcd(count(i), out.value(key(i)).get<int64_t>()));
  for (size_t i = 0; i < balancings.size(); ++i) {
    if (epochs == count(i)) continue;
    const double repeats =
        out.value(key(i)).get<double>() * static_cast<double>(epochs) / static_cast<double>(count(i));
    out.set(key(i), std::llround(std::min(repeats, 1e15)), balancings[i],
            concat("in ", counted(epochs, "epoch"), " of OneTrainer's, at each resolution"));
  }
  return epochs;
}

}  // namespace

int64_t import_concepts(Import& out, const Settings& args, const Json& concepts) {
  std::vector<Setting> balancings;
  const auto add = [&](const Settings& keys) {
    add_concept(out, args, keys);
    balancings.push_back(keys["balancing"]);
  };
  for (int64_t index = 0; const Json& entry : concepts) {
    if (!entry.is_object())
      fail("concepts.", index, " should be a table of settings, but is a ", entry.type_name(), ".");
    const Settings keys(out.defaults("concept_defaults"), concat("concepts.", index++, "."), migrate_concept(entry));
    if (is_trained(out, keys)) {
      add(keys);
    } else {
      keys.dismiss("*", "this concept is not trained on");
    }
    keys.dismiss("__version", "only for OneTrainer's own window and files");
    keys.settle_renamed(out);
  }
  if (balancings.empty()) add(Settings(out.defaults("concept_defaults"), "", migrate_concept(Json::object())));
  args["resolution"].not_needed("every concept has its own");
  return spread_repeats(out, balancings);
}

}  // namespace gesso::import::onetrainer
