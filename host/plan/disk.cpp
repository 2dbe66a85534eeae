#include "plan/disk.h"

#include <gesso/log.h>

#include <unordered_set>

#include "checkpoint/export.h"
#include "data/variants.h"
#include "files/disk_space.h"
#include "memory/quantized_file.h"
#include "util/text.h"

namespace gesso {
namespace {

int64_t bytes_for(int64_t values, at::ScalarType type) { return values * static_cast<int64_t>(at::elementSize(type)); }

int64_t times(const Plan& plan, const Interval& every) {
  return every.times(plan.steps - 1, plan.order.steps_per_epoch()) + 1;
}

/// A new one is whole before an old one is deleted.
int64_t held(const Plan& plan, const Interval& every, int64_t kept) {
  return std::min(times(plan, every) - 1, kept) + 1;
}

/// A full export also copies the model's other parts.
int64_t export_bytes(const Plan& plan) {
  return std::ssize(export_names(plan.config, 0)) * bytes_for(plan.work.parameters, plan.export_type()) +
         (plan.config.adapter ? 0 : plan.work.encoder_bytes * std::ssize(exported_weights(plan.config)));
}

DiskUse run_folder_use(const Plan& plan) {
  const Config::Output& output = plan.config.output;
  int64_t drawn = 0;
  for (const SampleJob& job : plan.samples) drawn += 4 * job.size.area();  // TensorBoard has a copy
  return {.checkpoints = held(plan, output.save_every, output.keep) * checkpoint_bytes(plan),
          .exports = held(plan, output.export_every, output.keep_exports) * export_bytes(plan),
          .samples = times(plan, plan.config.sample.every) * drawn};
}

int64_t cache_bytes(const Plan& plan, const OpenedModel& opened) {
  const int64_t variants = plan.config.cache_variants;
  int64_t total = 0;
  int64_t texts = 0;
  std::unordered_set<std::string_view> seen;
  for (const Image& image : plan.manifest.images) {
    total += latent_bytes(plan, image.bucket) * std::ssize(framings_of(image, variants));
    if (seen.insert(image.caption).second) texts += most_captions_of(image, variants);
  }
  total += texts * text_bytes(plan);
  const Format format = format_named(plan.memory.quantize);
  for (const auto& weight : opened.network(Role::denoiser).weights) {
    if (!is_quantized_in(*weight, format)) continue;
    const Stored stored = empty_quantized(weight->shape, format, at::kMeta);
    total += static_cast<int64_t>(stored.values.nbytes() + stored.scales.nbytes());
  }
  return total;
}

int64_t bytes_in(const fs::path& folder) {
  int64_t total = 0;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder, absent))
    total += entry.is_regular_file(absent) ? static_cast<int64_t>(entry.file_size()) : 0;
  return total;
}

int64_t checkpoints_to_come(const Plan& plan) {
  return std::max(checkpoint_bytes(plan),
                  run_folder_use(plan).checkpoints - bytes_in(plan.config.output.dir / "checkpoints"));
}

}  // namespace

int64_t checkpoint_bytes(const Plan& plan) { return std::llround(plan.work.trained_bytes + plan.work.optimizer_bytes); }

int64_t latent_bytes(const Plan& plan, Size bucket) {
  return 2 * bytes_for(c10::multiply_integers(plan.work.latents), at::kFloat) * bucket.area() / plan.work.bucket.area();
}

int64_t text_bytes(const Plan& plan) {
  int64_t total = 0;
  for (const auto& [name, described] : plan.work.text)
    total += described.second == at::kLong ? 0 : bytes_for(c10::multiply_integers(described.first), described.second);
  return total;
}

DiskUse disk_use(const Plan& plan, const OpenedModel& opened) {
  DiskUse use = run_folder_use(plan);
  use.cache = cache_bytes(plan, opened);
  return use;
}

void require_run_space(const Plan& plan) {
  const fs::path& folder = plan.config.output.dir;
  const int64_t needed = checkpoints_to_come(plan) + export_bytes(plan);
  if (const auto free = free_bytes(folder); free && *free < needed) {
    fail("Checkpoints and exports need ", format_bytes(needed), " more in ", folder.string(), ", and its disk has ",
         format_bytes(*free), " free. Free some space, ", plan.config.output.keep > 1 ? "lower output.keep, " : "",
         "or choose another output.dir.");
  }
}

void warn_of_filling_up(const Plan& plan) {
  const fs::path& folder = plan.config.output.dir;
  const DiskUse use = run_folder_use(plan);
  const int64_t needed = checkpoints_to_come(plan) + use.exports + use.samples - bytes_in(folder / "exports");
  if (const auto free = free_bytes(folder); free && *free < needed) {
    log::warn(concat("By its end this run needs ", format_bytes(needed), " more in ", folder.string(),
                     ", and its disk has ", format_bytes(*free),
                     " free. Set output.keep_exports, or raise output.export_every."));
  }
}

void require_cache_space(const Plan& plan, int64_t bytes) {
  const fs::path& folder = plan.config.cache_dir;
  if (const auto free = free_bytes(folder); free && *free < bytes) {
    fail("The cache needs ", format_bytes(bytes), " more in ", folder.string(), ", and its disk has ",
         format_bytes(*free),
         " free. Free some space, run `gesso cache --prune`, lower cache.variants, or choose another cache.dir.");
  }
}

}  // namespace gesso
