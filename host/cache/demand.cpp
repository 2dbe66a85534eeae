#include "cache/demand.h"

#include "util/watchdog.h"

namespace gesso {
namespace {

Demand prompts_of(const DataPlan& data) {
  Demand demand;
  for (const SampleJob& prompt : data.prompts) {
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

Use use_of(const DataPlan& data, const Draw& draw) {
  const Image& image = data.image(draw);
  const auto random = [&](Purpose purpose) { return Random(data.seed, purpose, draw.position); };
  const std::vector<Framing> framings = framings_of(image, data.variants);
  const auto variants = data.caches_text ? std::optional(data.variants) : std::nullopt;
  return {.framing = framings[random(Purpose::framing).next() % framings.size()],
          .caption = draw_caption(image, variants, random(Purpose::wording))};
}

Demand whole_demand(const DataPlan& data) {
  Demand demand = prompts_of(data);
  for (const Image& image : data.manifest.images) add_all_variants(demand, image, data.variants);
  return demand;
}

Demand demand_between(const DataPlan& data, int64_t step, int64_t last) {
  // That many epochs use nearly every variant.
  if ((last - step) / data.order.steps_per_epoch() > 4 * data.variants) return whole_demand(data);

  Demand demand = prompts_of(data);
  for (const Image& image : data.manifest.images) {
    if (image.repeats == 0) add_all_variants(demand, image, 1);
  }
  for (int64_t next = step + 1; next <= last; ++next, note_progress()) {
    for (const Draw& draw : data.order.draws_of(next)) {
      const Image& image = data.image(draw);
      const Use use = use_of(data, draw);
      demand.images.emplace_back(&image, use.framing);
      demand.texts.emplace(use.caption, caption_source(image));
    }
  }
  return demand;
}

}  // namespace gesso
