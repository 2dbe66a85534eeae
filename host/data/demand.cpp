#include "data/demand.h"

#include "report/watchdog.h"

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

std::string caption_source(const Picture& picture) { return "the caption of " + picture.path.string(); }

void add_all_variants(Demand& demand, const Picture& picture, int64_t variants) {
  for (const Framing& framing : framings_of(picture, variants)) demand.pictures.emplace_back(&picture, framing);
  for (const std::string& text : captions_of(picture, variants)) demand.texts.emplace(text, caption_source(picture));
  note_progress();
}

}  // namespace

Use use_of(const Plan& plan, const Draw& draw) {
  const Picture& picture = plan.manifest.pictures[draw.picture];
  const auto random = [&](Purpose purpose) { return Random(plan.config.train.seed, purpose, draw.position); };
  const std::vector<Framing> framings = framings_of(picture, plan.config.cache_variants);
  const auto variants = plan.caches_text ? std::optional(plan.config.cache_variants) : std::nullopt;
  return {.framing = framings[random(Purpose::framing).next() % framings.size()],
          .caption = draw_caption(picture, variants, random(Purpose::wording))};
}

Demand whole_demand(const Plan& plan) {
  Demand demand = prompts_of(plan);
  for (const Picture& picture : plan.manifest.pictures) add_all_variants(demand, picture, plan.config.cache_variants);
  return demand;
}

Demand demand_after(const Plan& plan, int64_t step) {
  const int64_t last = std::min(plan.updates, plan.config.output.save_every.next(step, plan.order.updates_per_epoch()));
  const int64_t epochs = (last - step) / plan.order.updates_per_epoch();
  // That many epochs use nearly every variant.
  if (!plan.config.cache_on_demand || epochs > 4 * plan.config.cache_variants) return whole_demand(plan);

  Demand demand = prompts_of(plan);
  for (const Picture& picture : plan.manifest.pictures) {
    if (picture.repeats == 0) add_all_variants(demand, picture, 1);
  }
  for (int64_t next = step + 1; next <= last; ++next, note_progress()) {
    for (const Draw& draw : plan.order.update(next)) {
      const Picture& picture = plan.manifest.pictures[draw.picture];
      const Use use = use_of(plan, draw);
      demand.pictures.emplace_back(&picture, use.framing);
      demand.texts.emplace(use.caption, caption_source(picture));
    }
  }
  return demand;
}

}  // namespace gesso
