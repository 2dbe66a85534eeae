#include "plan/disk.h"

#include <gesso/log.h>

#include <unordered_set>

#include "data/variants.h"
#include "files/disk_space.h"
#include "memory/quantized_file.h"
#include "step/optimizer_state.h"
#include "trainables/exports.h"
#include "util/text.h"

namespace gesso {
namespace {

/// A new one is whole before an old one is deleted.
int64_t held(const Plan& plan, const Interval& every, int64_t kept) {
  return std::min(times_due(plan, every) - 1, kept) + 1;
}

DiskUse run_folder_use(const Plan& plan) {
  const Config::Output& output = plan.config.output;
  int64_t drawn = 0;
  for (const SampleJob& job : plan.data.prompts) drawn += 4 * job.size.area();  // TensorBoard has a copy
  return {.checkpoints = held(plan, output.save_every, output.keep) * checkpoint_bytes(plan),
          .exports = held(plan, output.export_every, output.keep_exports) * export_bytes(plan),
          .samples = sample_rounds(plan) * drawn};
}

int64_t cache_bytes(const Plan& plan, const OpenedModel& opened) {
  const CacheEntries entries = cache_entries(plan);
  std::map<std::string, double> mean_rows;
  for (const auto& [folder, rows] : plan.data.text_rows) mean_rows[folder] = rows.mean;
  int64_t total = entries.image_bytes + entries.texts * plan.forecast.work.shapes.text_bytes(mean_rows);
  const Format format = format_named(plan.execution.memory.quantize);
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

CacheEntries cache_entries(const Plan& plan) {
  const int64_t variants = plan.config.cache_variants;
  const EncodedShapes& shapes = plan.forecast.work.shapes;
  CacheEntries entries;
  std::unordered_set<std::string_view> captions;
  std::set<std::pair<std::string_view, Size>> images;  // a small one may have one bucket at several resolutions
  for (const Image& image : plan.data.manifest.images) {
    const int64_t framings = std::ssize(framings_of(image, variants));
    if (captions.insert(image.caption).second || plan.data.text_sees_images)
      entries.texts += most_captions_of(image, variants) * (plan.data.text_sees_images ? framings : 1);
    if (!images.emplace(image.digest, image.bucket).second && image.inputs.empty()) continue;
    const auto add = [&](int64_t count, Size bucket, int64_t bytes) {
      entries.images += count;
      entries.pixels += count * bucket.area();
      entries.original_pixels += count * image.original.area();
      entries.image_bytes += count * bytes;
    };
    add(framings * (image.rejected ? 2 : 1), image.bucket, shapes.latent_bytes(image.bucket));
    for (const View& view : plan.data.views(image)) {
      for (const InputImage& input : view.inputs)
        add(1, input.as_pixels ? Size() : input.framing.bucket, shapes.input_bytes(input));
    }
  }
  return entries;
}

int64_t times_due(const Plan& plan, const Interval& every) {
  return every.times(plan.schedule.steps - 1, plan.schedule.steps_per_epoch) + 1;
}

// A full export also copies the model's other parts.
int64_t export_bytes(const Plan& plan) {
  const Work& work = plan.forecast.work;
  const int64_t one_form = work.parameters * static_cast<int64_t>(at::elementSize(plan.export_type()));
  const int64_t others = plan.config.is_frozen(Role::denoiser) ? 0 : work.encoder_bytes;
  const int64_t forms = std::max<int64_t>(1, std::ssize(export_forms(plan.config)) - std::ssize(plan.config.words));
  return std::ssize(exported_weights(plan.config)) * (forms * one_form + others);
}

int64_t checkpoint_bytes(const Plan& plan) {
  return std::llround(plan.forecast.work.trained_bytes + plan.forecast.work.optimizer_bytes);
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

}  // namespace gesso
