#include "plan/starting_values.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "data/input_rules.h"
#include "data/review.h"
#include "data/variants.h"
#include "plan/cautions.h"
#include "util/embedded.h"
#include "util/text.h"

namespace gesso {
namespace {

/// The tables of share/starting.toml that apply, merged.
Json recipe_for(const Config& config, const InputRules& inputs) {
  static const Json all = parse_toml(std::string(embedded_file("starting.toml").value_or("")), "starting.toml");
  Json recipe = all.at("usual");
  if (inputs.least > 0) recipe.update(all.at("with_inputs"));
  for (const auto& [table, name] : {std::pair("family", config.family.name),
                                    {"adapter", config.adapter.kind.name},
                                    {"objective", config.objective.kind.name}})
    recipe.update(all.at(table).value(name, Json::object()));
  return recipe;
}

/// Each file of the datasets that are to be learned, once. What would stop a run is left for the plan to say.
std::vector<Image> subject_images(const Config& config, const OpenedModel& opened) {
  std::vector<Dataset> datasets = config.data;
  ScanSettings settings = scan_settings(config, opened);
  for (Dataset& dataset : datasets) {
    dataset = without_stops(dataset);
    dataset.holdout = 0;
    if (dataset.inputs.empty() && settings.inputs.use != InputRules::inpainting) settings.inputs = {};
  }
  try {
    std::vector<Image> images = scan_datasets(datasets, settings).images;
    std::set<std::string> seen;
    std::erase_if(images, [&](const Image& one) { return one.dataset->regularize || !seen.insert(one.digest).second; });
    return images;
  } catch (const Error&) {
    return {};
  }
}

int64_t divided_up(int64_t count, int64_t by) { return (count + by - 1) / by; }

/// A round number that gives ten saves at the most.
int64_t save_interval(int64_t steps) {
  constexpr int64_t most_saves = 10;
  for (int64_t scale = 1;; scale *= 10) {
    for (const int64_t round : {10, 25, 50}) {
      if (round * scale * most_saves >= steps) return round * scale;
    }
  }
}

class Starter {
 public:
  Starter(const Config& config, const OpenedModel& opened)
      : config_(config),
        info_(opened.info()),
        inputs_(input_rules(opened)),
        recipe_(recipe_for(config, inputs_)),
        images_(subject_images(config, opened)) {}

  std::vector<StartingValue> choose() && {
    choose_rank_and_rate();
    for (const Dataset& dataset : config_.data) choose_for(dataset);
    choose_length();
    choose_prompt();
    if (config_.is_frozen(Role::denoiser))
      add("memory.quantize", "auto", "rounds the frozen weights if that saves the run from being much slower");
    return std::move(values_);
  }

 private:
  void add(std::string key, Json value, std::string reason) {
    values_.push_back({.key = std::move(key), .value = std::move(value), .reason = std::move(reason)});
  }

  void choose_rank_and_rate() {
    if (config_.adapter.kind.options.find<int64_t>("rank") != nullptr && config_.adapter.init_from.empty())
      add("adapter.rank", recipe_.at("rank"), "a higher one holds more, in a larger file; alpha follows it");
    if (const auto usual = usual_rate(config_)) {
      const double share = config_.is_frozen(Role::denoiser) ? recipe_.at("rate").get<double>() : 1;
      add("optimizer.lr", std::stod(with_digits(*usual * share, 3)),
          concat("usual for ", config_.is_frozen(Role::denoiser) ? "this task" : "a full fine-tune", " with ",
                 config_.optimizer.name));
    }
  }

  void choose_for(const Dataset& dataset) {
    constexpr int64_t one_in = 20, least_held = 2, most_held = 32;
    add(dataset.key + ".resolution", info_.resolution, "the model's own; a lower one is faster");
    if (dataset.inputs.empty() && inputs_.least > 0 && inputs_.use != InputRules::inpainting) {
      add(dataset.key + ".inputs", Json::array(),
          inputs_.describe() + ": name the folders whose images have the names of the dataset's");
    }
    if (dataset.regularize) return;
    const int64_t count =
        std::ranges::count_if(images_, [&](const Image& one) { return one.dataset->key == dataset.key; });
    const bool can_spare = count >= one_in;
    add(dataset.key + ".holdout", can_spare ? std::clamp(count / one_in, least_held, most_held) : 0,
        can_spare ? concat("of ", count, " images, for the validation loss")
                  : concat("images for the validation loss; none is spared from fewer than ", one_in));
  }

  void choose_length() {
    int64_t samples = 0;
    for (const Image& image : images_) samples += image.repeats;
    const int64_t batch = config_.train.global_batch;
    const int64_t epoch = std::max<int64_t>(1, divided_up(samples, batch));
    const auto most = recipe_.at("most_steps").get<int64_t>();
    const int64_t wanted = divided_up(std::ssize(images_) * recipe_.at("uses").get<int64_t>(), batch);
    int64_t steps = std::max(epoch, std::min(std::max(wanted, recipe_.at("least_steps").get<int64_t>()), most));
    steps = divided_up(steps, save_interval(steps)) * save_interval(steps);

    const Interval& stated = config_.train.length;
    if (stated.epochs == 0)
      add("train.steps", steps, concat("for ", counted(std::ssize(images_), "image"), "; or epochs"));
    add("output.save_every", save_interval(stated.steps + stated.epochs > 0 ? stated.next(0, epoch) : steps),
        "steps, or \"1 epoch\"; each save has an export and samples");
  }

  // A caption of middling length is more likely than the first to be like the others.
  void choose_prompt() {
    constexpr size_t longest = 2000;
    std::vector<std::pair<std::string, const Image*>> captions;
    for (const Image& image : images_) {
      const std::vector<std::string> own = whole_captions(image);
      if (!own.empty() && !own[0].empty() && own[0].size() <= longest) captions.emplace_back(own[0], &image);
    }
    if (captions.empty()) return add("sample.prompts", Json::array(), "such as [\"a photo of a cat\"]");
    std::ranges::stable_sort(captions, {}, [](const auto& one) { return one.first.size(); });
    const auto& [caption, image] = captions[captions.size() / 2];

    Json prompt{{"prompt", caption}};
    for (const Partner& input : image->inputs) prompt["images"].push_back(input.path.string());
    if (inputs_.use == InputRules::inpainting) {
      if (!image->inpaint_mask) {
        return add("sample.prompts", Json::array(),
                   R"(such as [{ prompt = "a cat", images = ["sofa.png"], mask = "mask.png" }])");
      }
      prompt.update({{"images", Json::array({image->path.string()})}, {"mask", image->inpaint_mask->path.string()}});
    } else if (std::ssize(image->inputs) < inputs_.least) {
      return add("sample.prompts", Json::array(), R"(such as [{ prompt = "a cat", images = ["input.png"] }])");
    }
    add("sample.prompts", Json::array({prompt.size() == 1 ? Json(caption) : prompt}),
        "one of the captions; add some that the dataset does not show");
    const Json sampling = recipe_.value("sample", Json::object());
    for (const auto& [key, value] : sampling.items()) add("sample." + key, value, "what this objective teaches");
  }

  const Config& config_;
  const ModelInfo& info_;
  InputRules inputs_;
  Json recipe_;
  std::vector<Image> images_;
  std::vector<StartingValue> values_;
};

}  // namespace

std::vector<StartingValue> starting_values(const Config& config, const OpenedModel& opened) {
  return Starter(config, opened).choose();
}

}  // namespace gesso
