// The validation images of diffusers' scripts.

#include "import/diffusers.h"
#include "import/tasks.h"
#include "util/text.h"

namespace gesso::import {
namespace {

constexpr size_t most_samples = 64;

void import_interval(Import& out, const Keys& args, const Setting& prompt) {
  const Setting every = args[out.model().value("sample_interval", "validation_epochs")];
  if (prompt.key().name != "final_validation_prompt" && every.integer() > 0) {
    return out.set("sample.every",
                   every.key().name == "validation_epochs" ? Json(in_epochs(every)) : Json(every.integer()), every);
  }
  every.not_needed("samples are drawn only at the end");
  const Json steps = out.value("train.steps");
  out.set("sample.every", steps.is_null() ? Json(in_epochs(args["num_train_epochs"])) : steps, prompt);
}

/// A single prompt or image goes with each of the other's list.
std::vector<Json> cases_of(Import& out, const Setting& prompt, const Setting& image) {
  const std::vector<std::string> images = out.model().contains("inputs") ? texts_of(image) : std::vector<std::string>();
  const bool is_list = prompt.key().name == "validation_prompts" || out.model().contains("side_network");
  const std::vector<std::string> texts = is_list ? texts_of(prompt) : std::vector{prompt.text()};
  if (texts.size() > 1 && images.size() > 1 && texts.size() != images.size())
    image.reject("one image, or one for each validation_prompt");
  std::vector<Json> cases;
  for (size_t i = 0; !texts.empty() && i < std::max(texts.size(), images.size()); ++i) {
    Json& one = cases.emplace_back(Json{{"prompt", texts[i % texts.size()]}});
    if (images.empty()) continue;
    one["images"] = Json::array({sample_image(out, images[i % images.size()])});
    Import::credit("sample.prompts", image);
  }
  return cases;
}

}  // namespace

void import_diffusers_samples(Import& out, const Keys& args) {
  const Setting prompt = args["validation_prompt validation_prompts final_validation_prompt"];
  const Setting count = args["num_validation_images"];
  if (const Setting own = args["run_validation"]; own.flag())
    own.unsupported("the script has prompts of its own; write sample.prompts");
  if (!prompt.has_value() || count.integer() < 1) return args.dismiss("*validation_* val_*", "no samples are drawn");
  import_interval(out, args, prompt);
  prompt.settle(Fate::carried, "drawn at the training resolution, where the script takes the model's");
  const int64_t seed = std::clamp<int64_t>(args["seed"].integer(), 0, int64_t{1} << 62);
  size_t total = 0;
  for (Json& one : cases_of(out, prompt, args["validation_image val_image_url val_image_url_or_path"])) {
    for (int64_t i = 0; i < count.integer() && total <= most_samples; ++i) {
      one["seed"] = seed + static_cast<int64_t>(total);
      if (total++ < most_samples) out.add_prompt(one, {prompt, count});
    }
  }
  if (total > most_samples)
    (count.integer() > 1 ? count : prompt).unsupported(concat("the import stops at ", most_samples));
  const Json fixed = out.model().value("sample", Json::object());
  for (const auto& [key, value] : fixed.items()) out.set("sample." + key, value, prompt);
}

}  // namespace gesso::import
