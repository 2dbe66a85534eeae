#include "cache/demand.h"

#include "util/watchdog.h"

namespace gesso {
namespace {

Demand prompts_of(const DataPlan& data) {
  Demand demand;
  for (const SampleJob& prompt : data.prompts) {
    std::ranges::copy(prompt.images, std::back_inserter(demand.inputs));
    demand.texts.emplace(data.text(prompt.text, prompt.images), "a sample prompt");
    if (prompt.negative) demand.texts.emplace(data.text(*prompt.negative, prompt.images), "a negative prompt");
  }
  return demand;
}

void add_view(Demand& demand, const DataPlan& data, const Image& image, const View& view) {
  demand.images.emplace_back(&image, view.framing);
  std::ranges::copy(view.inputs, std::back_inserter(demand.inputs));
  if (view.rejected) demand.inputs.push_back(*view.rejected);
  for (const auto& [name, words] : data.objective_prompts)
    demand.texts.emplace(data.text(words.value_or(""), view.inputs), "the objective's prompt " + name);
}

void add_caption(Demand& demand, Text text, const Image& image) {
  demand.texts.emplace(std::move(text), "the caption of " + image.path.string());
}

void add_all_variants(Demand& demand, const DataPlan& data, const Image& image) {
  const std::vector<View> views = data.views(image);
  for (const View& view : views) add_view(demand, data, image, view);
  for (const std::string& words : captions_of(image, data.variants)) {
    for (size_t i = 0; i < (data.text_sees_images ? views.size() : 1); ++i)
      add_caption(demand, data.text(words, views[i].inputs), image);
  }
  note_progress();
}

}  // namespace

Use use_of(const DataPlan& data, const Draw& draw) {
  const Image& image = data.image(draw);
  const auto random = [&](Purpose purpose) { return Random(data.seed, purpose, draw.position); };
  const std::vector<View> views = data.views(image);
  const auto variants = data.caches_text ? std::optional(data.variants) : std::nullopt;
  Use use{views[random(Purpose::framing).next() % views.size()],
          draw_caption(image, variants, random(Purpose::wording))};
  if (const double share = image.repeats > 0 ? image.dataset->input_dropout : 0; share > 0) {
    const double dice = random(Purpose::input_dropout).uniform();
    if (dice < 2 * share) use.caption.clear();
    use.without_source = dice >= share && dice < 3 * share;
  }
  return use;
}

Demand whole_demand(const DataPlan& data) {
  Demand demand = prompts_of(data);
  for (const Image& image : data.manifest.images) add_all_variants(demand, data, image);
  return demand;
}

Demand demand_between(const DataPlan& data, int64_t step, int64_t last) {
  // That many epochs use nearly every variant.
  if ((last - step) / data.order.steps_per_epoch() > 4 * data.variants) return whole_demand(data);

  Demand demand = prompts_of(data);
  for (const Image& image : data.manifest.images) {
    if (image.repeats == 0) add_all_variants(demand, data, image);
  }
  for (int64_t next = step + 1; next <= last; ++next, note_progress()) {
    for (const Draw& draw : data.order.draws_of(next)) {
      const Image& image = data.image(draw);
      const Use use = use_of(data, draw);
      add_view(demand, data, image, use);
      add_caption(demand, data.text(use.caption, use.inputs), image);
    }
  }
  return demand;
}

}  // namespace gesso
