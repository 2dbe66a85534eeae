#include "plan/plan.h"

#include <gesso/log.h>

#include "data/input_rules.h"
#include "data/markers.h"
#include "data/variants.h"
#include "memory/cards.h"
#include "plan/cautions.h"
#include "plan/choice.h"
#include "plan/device_pace.h"
#include "plan/text_rows.h"
#include "step/objective_pass.h"
#include "step/sampling.h"
#include "util/text.h"

namespace gesso {
namespace {

/// Gesso must never write among its inputs, nor read its own samples as training images.
void check_folders(const Config& config) {
  std::vector<std::pair<std::string, fs::path>> inputs;
  if (fs::path(config.model).is_absolute()) inputs.emplace_back("model.path", config.model);
  if (!config.adapter.init_from.empty()) inputs.emplace_back("adapter.init_from", config.adapter.init_from);
  if (!config.adapter.helper.empty()) inputs.emplace_back("adapter.helper", config.adapter.helper);
  for (const Dataset& dataset : config.data) inputs.emplace_back(dataset.key + ".path", dataset.path);
  for (const Dataset& dataset : config.data) {
    for (const auto& [key, folder] : dataset.side_folders()) inputs.emplace_back(concat(dataset.key, ".", key), folder);
  }
  for (const auto& [key, input] : inputs) {
    for (const auto& [own_key, own] :
         {std::pair("output.dir", config.output.dir), std::pair("cache.dir", config.cache_dir)}) {
      if (is_within(own, input)) {
        fail(own_key, " (", own.string(), ") is inside ", key, " (", input.string(), "), which Gesso only reads. Set ",
             own_key, " to a folder elsewhere.");
      }
    }
    if (is_within(input, config.cache_dir / "v1")) {
      fail(key, " (", input.string(), ") is among the entries of cache.dir, where Gesso removes files. ",
           "Choose another cache.dir.");
    }
    for (const char* managed : {"checkpoints", "exports", "samples", "superseded"}) {
      if (is_within(input, config.output.dir / managed)) {
        fail(key, " (", input.string(), ") is inside the ", managed,
             " of output.dir, where Gesso moves and removes files. Choose another output.dir.");
      }
    }
  }
}

Order make_order(const Manifest& manifest, int64_t global_batch, int64_t seed) {
  std::vector<Order::Entry> entries;
  entries.reserve(manifest.images.size());
  for (const Image& image : manifest.images)
    entries.push_back({.bucket = image.bucket,
                       .repeats = image.repeats,
                       .regularizes = image.dataset->regularize,
                       .inputs = image.input_sizes()});
  return {std::move(entries), global_batch, seed};
}

int64_t warmup_steps(const Config::Rates& rates, int64_t steps) {
  const int64_t warmup =
      rates.warmup_steps.value_or(std::llround(rates.warmup_share.value_or(0) * static_cast<double>(steps)));
  if (warmup > steps) {
    log::warn(concat("scheduler.warmup_steps is ", warmup, ", but the run has ", counted(steps, "step"),
                     ", so the rate never reaches optimizer.lr."));
  }
  return warmup;
}

void point_out_other_ranks(const AdapterSettings& adapter, const std::vector<RankCount>& ranks) {
  const auto* rank = adapter.kind.options.find<int64_t>("rank");
  if (adapter.init_from.empty() || rank == nullptr) return;
  const auto alpha = adapter.kind.options.get<double>("alpha");
  const auto states = [&](const char* key) { return std::ranges::count(adapter.stated, key) > 0; };
  const auto other = std::ranges::find_if(ranks, [&](const RankCount& one) {
    return (states("rank") && one.rank != *rank) || (states("alpha") && one.alpha != static_cast<float>(alpha));
  });
  if (other == ranks.end()) return;
  log::warn(concat("The config has rank ", *rank, " and alpha ", alpha, ", but adapter.init_from has rank ",
                   other->rank, " and alpha ", other->alpha, " in ", counted(other->layers, "layer"),
                   ". The file's layers keep their own, and the config's are for any that it lacks."));
}

void require_trainable_encoders(const Config& config, const OpenedModel& opened) {
  if (config.trainable(Role::text_encoder) != nullptr &&
      std::ranges::none_of(opened.model().text_encoders(), &TextEncoder::trainable))
    fail("adapter.text_encoders is true, but ", opened.info().name,
         " has no text encoder that can be trained. Remove it.");
}

void require_suited_objective(const Chosen<Objective>& objective, const OpenedModel& opened) {
  if (const std::string reason = objective.component->obstacle(opened.model(), objective.options); !reason.empty())
    fail("objective.name = \"", objective.name, "\" cannot train ", opened.info().name, ": ", reason, ".");
}

/// A word that no text has would get no gradient.
void require_words_in_use(const Config& config, const DataPlan& data) {
  for (const NewWord& word : config.words) {
    const auto has_it = [token = ascii_lowercase(word.token)](const std::string& text) {
      return ascii_lowercase(text).find(token) != std::string::npos;
    };
    const auto is_captioned_so = [&](const Image& image) { return std::ranges::any_of(whole_captions(image), has_it); };
    if (std::ranges::none_of(data.manifest.images, is_captioned_so)) {
      fail(word.key, ".token is ", word.token,
           ", but no caption has it. Write it into the captions, or set data.trigger = \"", word.token, "\".");
    }
  }
}

/// One rank of each machine decodes, and the others find its results.
Manifest scan_on_ranks(const Config& config, const ScanSettings& scan, World& world) {
  std::optional<Manifest> scanned;
  world.together([&] {
    if (world.place().local_rank == 0) scanned = scan_datasets(config.data, scan);
  });
  return scanned ? std::move(*scanned) : scan_datasets(config.data, scan);
}

DataPlan plan_data(const Config& config, const OpenedModel& opened, World& world, int64_t global_batch) {
  const ModelInfo& info = opened.info();
  Manifest manifest = scan_on_ranks(config, scan_settings(config, opened), world);
  Order order = make_order(manifest, global_batch, config.train.seed);
  const auto is_cached = [&](const TextEncoder* encoder) { return !is_trained(*encoder, config); };
  DataPlan data{
      .manifest = std::move(manifest),
      .order = std::move(order),
      .global_batch = global_batch,
      .seed = config.train.seed,
      .variants = config.cache_variants,
      .caches_text = std::ranges::any_of(opened.model().text_encoders(), is_cached),
      .input_use = input_rules(opened).use,
      .text_sees_images = std::ranges::any_of(
          opened.model().text_encoders(), [](const TextEncoder* encoder) { return as_seeing(*encoder) != nullptr; }),
      .objective_prompts = objective_traits(config).prompts};
  for (auto& [name, words] : data.objective_prompts) {
    if (!words) words = info.uses_negative_prompt ? info.default_negative_prompt : "";
  }
  require_words_in_use(config, data);
  const std::string& trigger = config.data[0].captions.trigger;
  for (Prompt prompt : config.sample.prompts) {
    if (!trigger.empty()) prompt.text = with_markers_filled(prompt.text, trigger);
    data.prompts.push_back(settle(prompt, opened, config.data[0].largest_resolution(info.resolution)));
  }
  data.text_rows = count_text_rows(data, opened.model());
  if (global_batch > data.order.samples()) {
    log::warn(concat("The batch of ", counted(global_batch, "image"),
                     " is larger than the dataset, so each step holds its ", counted(data.order.samples(), "sample"),
                     " and no more. Lower the batch, or raise data.repeats."));
  }
  return data;
}

RunSchedule plan_schedule(const Config& config, const Order& order) {
  const int64_t steps = config.train.length.next(0, order.steps_per_epoch());
  return {.steps = steps,
          .steps_per_epoch = order.steps_per_epoch(),
          .warmup = warmup_steps(config.rates, steps),
          .scheduler = config.scheduler,
          .peak = config.rates.peak,
          .final = config.rates.final};
}

}  // namespace

Plan make_plan(Config config, const OpenedModel& opened, World& world, const Inherited& inherited) {
  check_folders(config);
  require_trainable_encoders(config, opened);
  require_suited_objective(config.objective.kind, opened);
  require_suited_data(config, opened);
  warn_of_poor_choices(config, opened.info());
  const Device device = config.train.card.empty() ? Device(config.train.device, world.place())
                                                  : Device(card_named(config.train.card), world.place());
  const Execution execution{.device = device,
                            .place = world.place(),
                            .type = device.compute_type(config.train.precision),
                            .cache_folder = config.cache_dir,
                            .deterministic = config.train.deterministic};
  DataPlan data = plan_data(config, opened, world, inherited.global_batch.value_or(config.train.global_batch));
  const RunSchedule schedule = plan_schedule(config, data.order);
  Plan plan{.config = std::move(config), .data = std::move(data), .schedule = schedule, .execution = execution};
  choose_memory(plan, opened, world, inherited.quantize);
  plan.forecast.pace = find_pace(plan, opened);
  point_out_other_ranks(plan.config.adapter, plan.forecast.work.ranks);
  return plan;
}

Plan make_plan(Config config, const OpenedModel& opened) {
  World unconnected(config.distributed.place);
  return make_plan(std::move(config), opened, unconnected);
}

Demand demand_after(const Plan& plan, int64_t step) {
  const int64_t last = std::min(plan.schedule.steps, plan.schedule.next(plan.config.output.save_every, step));
  return plan.config.cache_on_demand ? demand_between(plan.data, step, last) : whole_demand(plan.data);
}

void require_fit(const Plan& plan) {
  if (!plan.forecast.refusal.empty()) fail(plan.forecast.refusal);
}

}  // namespace gesso
