#include "plan/plan.h"

#include <gesso/log.h>
#include <gesso/scheduler.h>

#include "data/markers.h"
#include "plan/choice.h"
#include "util/text.h"

namespace gesso {
namespace {

/// Gesso must never write among its inputs, nor read its own samples as training images.
void check_folders(const Config& config) {
  std::vector<std::pair<std::string, fs::path>> inputs;
  if (fs::path(config.model).is_absolute()) inputs.emplace_back("model.path", config.model);
  if (config.adapter && !config.adapter->init_from.empty())
    inputs.emplace_back("adapter.init_from", config.adapter->init_from);
  for (size_t i = 0; i < config.data.size(); ++i) inputs.emplace_back(concat("data.", i, ".path"), config.data[i].path);
  for (size_t i = 0; i < config.data.size(); ++i) {
    if (!config.data[i].masks.empty()) inputs.emplace_back(concat("data.", i, ".masks"), config.data[i].masks);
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
    entries.push_back({.bucket = image.bucket, .repeats = image.repeats, .regularizes = image.dataset->regularize});
  return {std::move(entries), global_batch, seed};
}

int64_t warmup_steps(const Config::Rates& rates, int64_t steps) {
  const int64_t warmup =
      rates.warmup_steps.value_or(std::llround(rates.warmup_share.value_or(0) * static_cast<double>(steps)));
  if (warmup > steps) {
    log::warn(concat("scheduler.warmup_steps is ", warmup, ", but the run has ", counted(steps, "update"),
                     ", so the rate never reaches optimizer.lr."));
  }
  return warmup;
}

void point_out_other_ranks(const AdapterSettings& adapter, const std::vector<RankCount>& ranks) {
  const auto states = [&](const char* key) { return std::ranges::count(adapter.stated, key) > 0; };
  const auto other = std::ranges::find_if(ranks, [&](const RankCount& one) {
    return (states("rank") && one.rank != adapter.rank) ||
           (states("alpha") && one.alpha != static_cast<float>(adapter.alpha));
  });
  if (adapter.init_from.empty() || other == ranks.end()) return;
  log::warn(concat("The config has rank ", adapter.rank, " and alpha ", adapter.alpha,
                   ", but adapter.init_from has rank ", other->rank, " and alpha ", other->alpha, " in ",
                   counted(other->layers, "layer"),
                   ". The file's layers keep their own, and the config's are for any that it lacks."));
}

/// The final rate keeps its share of the peak.
double rate_for(const Plan& plan, int64_t step, double peak) {
  const Config::Rates& rates = plan.config.rates;
  const Schedule schedule{.done = step - 1,
                          .total = plan.steps,
                          .warmup = plan.warmup,
                          .peak = peak,
                          .final = rates.final > 0 ? rates.final * (peak / rates.peak) : 0};
  return plan.config.scheduler.component->rate(schedule, plan.config.scheduler.options);
}

}  // namespace

double Plan::rate(int64_t step) const { return rate_for(*this, step, config.rates.peak); }

double Plan::text_encoder_rate(int64_t step) const { return rate_for(*this, step, config.rates.text_encoder_peak); }

std::map<Size, int64_t> Plan::buckets() const {
  std::map<Size, int64_t> counts;
  for (const Image& image : manifest.images) {
    if (image.repeats > 0) counts[image.bucket] += image.repeats;
  }
  return counts;
}

Plan make_plan(Config config, const OpenedModel& opened, const Inherited& inherited, std::shared_ptr<World> world) {
  check_folders(config);
  const ModelInfo& info = opened.info();
  const ScanSettings scan{
      .default_resolution = info.resolution, .size_multiple = info.size_multiple, .cache_folder = config.cache_dir};
  std::optional<Manifest> scanned;
  if (world && !world->alone()) {  // one rank of each machine decodes, and the others find its results
    world->together([&] {
      if (world->place().local_rank == 0) scanned = scan_datasets(config.data, scan);
    });
  }
  if (!world) world = std::make_shared<World>(config.distributed.place);
  const Device device(config.train.device, world->place());
  const at::ScalarType type = device.compute_type(config.train.precision);
  Manifest manifest = scanned ? std::move(*scanned) : scan_datasets(config.data, scan);
  const int64_t global_batch = inherited.global_batch.value_or(config.train.global_batch);
  Order order = make_order(manifest, global_batch, config.train.seed);

  Plan plan{.config = std::move(config),
            .world = std::move(world),
            .device = device,
            .type = type,
            .manifest = std::move(manifest),
            .order = std::move(order),
            .global_batch = global_batch};
  plan.steps = plan.config.train.length.next(0, plan.order.steps_per_epoch());
  plan.warmup = warmup_steps(plan.config.rates, plan.steps);
  plan.caches_text = std::ranges::any_of(
      opened.model().text_encoders(), [&](const TextEncoder* encoder) { return !is_trained(*encoder, plan.config); });
  plan.timesteps = plan.config.objective.timesteps.value_or(info.timesteps);
  plan.guidance = plan.config.objective.guidance.value_or(info.training_guidance);
  const std::string& trigger = plan.config.data[0].captions.trigger;
  for (Prompt prompt : plan.config.sample.prompts) {
    if (!trigger.empty()) prompt.text = with_markers_filled(prompt.text, trigger);
    plan.samples.push_back(settle(prompt, info, plan.config.data[0].resolution.value_or(info.resolution)));
  }
  if (global_batch > plan.order.samples()) {
    log::warn(concat("The batch of ", counted(global_batch, "picture"),
                     " is larger than the dataset, so each update holds ", "its ",
                     counted(plan.order.samples(), "sample"), " and no more. Lower the batch, or raise data.repeats."));
  }
  choose_memory(plan, opened, inherited.quantize);
  if (plan.config.adapter) point_out_other_ranks(*plan.config.adapter, plan.work.ranks);
  return plan;
}

void require_fit(const Plan& plan) {
  if (!plan.refusal.empty()) fail(plan.refusal);
}

}  // namespace gesso
