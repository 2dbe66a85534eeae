#include "cache/demand.h"

#include "util/watchdog.h"

namespace gesso {
namespace {

Demand prompts_of(const Plan& plan) {
  Demand demand;
  for (const SampleJob& prompt : plan.samples) {
    demand.texts.emplace(prompt.text, "a sample prompt");
    if (prompt.negative) demand.texts.emplace(*prompt.negative, "a negative prompt");
  }
  return demand;
}

std::string caption_source(const Image& image) { return "the caption of " + image.path.string(); }

void add_all_variants(Demand& demand, const Image& image, int64_t variants) {
  for (const Framing& framing : framings_of(image, variants)) demand.images.emplace_back(&image, framing);
  for (const std::string& text : captions_of(image, variants)) demand.texts.emplace(text, caption_source(image));
  note_progress();
}

}  // namespace

Use use_of(const Plan& plan, const Draw& draw) {
  const Image& image = plan.manifest.images[draw.image];
  const auto random = [&](Purpose purpose) { return Random(plan.config.train.seed, purpose, draw.position); };
  const std::vector<Framing> framings = framings_of(image, plan.config.cache_variants);
  const auto variants = plan.caches_text ? std::optional(plan.config.cache_variants) : std::nullopt;
  return {.framing = framings[random(Purpose::framing).next() % framings.size()],
          .caption = draw_caption(image, variants, random(Purpose::wording))};
}

Demand whole_demand(const Plan& plan) {
  Demand demand = prompts_of(plan);
  for (const Image& image : plan.manifest.images) add_all_variants(demand, image, plan.config.cache_variants);
  return demand;
}

Demand demand_after(const Plan& plan, int64_t step) {
  const int64_t last = std::min(plan.steps, plan.config.output.save_every.next(step, plan.order.steps_per_epoch()));
  const int64_t epochs = (last - step) / plan.order.steps_per_epoch();
  // That many epochs use nearly every variant.
  if (!plan.config.cache_on_demand || epochs > 4 * plan.config.cache_variants) return whole_demand(plan);

  Demand demand = prompts_of(plan);
  for (const Image& image : plan.manifest.images) {
    if (image.repeats == 0) add_all_variants(demand, image, 1);
  }
  for (int64_t next = step + 1; next <= last; ++next, note_progress()) {
    for (const Draw& draw : plan.order.update(next)) {
      const Image& image = plan.manifest.images[draw.image];
      const Use use = use_of(plan, draw);
      demand.images.emplace_back(&image, use.framing);
      demand.texts.emplace(use.caption, caption_source(image));
    }
  }
  return demand;
}

}  // namespace gesso
