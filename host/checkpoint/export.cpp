#include "checkpoint/export.h"

#include <gesso/version.h>
#include <unistd.h>

#include <climits>

#include "trainables/exports.h"

namespace gesso {
namespace {

/// What ComfyUI's and Forge's browsers show. No caption and no path of the user's goes into it.
Metadata metadata_for(const Plan& plan, const ModelInfo& info, int64_t step) {
  const Config& config = plan.config;
  const int64_t resolution = config.data[0].largest_resolution(info.resolution);
  Metadata metadata{{"format", "pt"},
                    {"software", "Gesso " GESSO_VERSION},
                    {"modelspec.sai_model_spec", "1.0.1"},
                    {"modelspec.title", config.output.name},
                    {"modelspec.resolution", concat(resolution, "x", resolution)},
                    {"ss_output_name", config.output.name},
                    {"ss_sd_model_name", fs::path(config.model).filename()},
                    {"ss_num_train_images", concat(plan.data.order.samples())},
                    {"ss_optimizer", config.optimizer.name},
                    {"ss_learning_rate", concat(config.rates.peak)},
                    {"ss_seed", concat(config.train.seed)},
                    {"ss_epoch", concat(plan.data.order.epoch(step))},
                    {"ss_steps", concat(step)}};
  metadata.insert(info.metadata.begin(), info.metadata.end());
  if (!config.trains(Trainable::Kind::adapter)) {
    metadata.erase("ss_network_module");
    return metadata;
  }
  metadata["modelspec.architecture"] += "/lora";
  if (const auto& ranks = plan.forecast.work.ranks; !ranks.empty())
    metadata.insert({{"ss_network_dim", concat(ranks[0].rank)}, {"ss_network_alpha", concat(ranks[0].alpha)}});
  const Chosen<AdapterKind>& kind = config.adapter.kind;
  for (const auto& [key, value] : kind.component->traits(kind.options).metadata) metadata[key] = value;
  return metadata;
}

fs::path export_name(const Config& config, int64_t step, Weights which, const ExportForm& form) {
  return concat("exports/", config.output.name, "-", padded(step), which == Weights::ema ? "-ema" : "", form.ending);
}

}  // namespace

std::vector<fs::path> export_names(const Config& config, int64_t step) {
  std::vector<fs::path> names;
  for (const Weights which : exported_weights(config)) {
    for (const ExportForm& form : export_forms(config)) names.push_back(export_name(config, step, which, form));
  }
  return names;
}

void require_possible_names(const Config& config, int64_t last_step) {
  constexpr int64_t room_for_inner_paths = 128;  // superseded/N/, and the files of a diffusers folder
  fs::path folder = config.output.dir;
  for (std::error_code absent; !fs::exists(folder, absent);) folder = folder.parent_path();
  const int64_t stated = pathconf(folder.c_str(), _PC_NAME_MAX);
  const int64_t limit = std::min(stated > 0 ? stated : NAME_MAX,
                                 PATH_MAX - room_for_inner_paths - std::ssize(config.output.dir.native()));
  std::vector<fs::path> names = export_names(config, last_step);
  if (!config.sample.prompts.empty()) names.push_back(sample_name(config, last_step, config.sample.prompts.size() - 1));
  int64_t longest = 0;
  for (const fs::path& name : names) longest = std::max(longest, std::ssize(name.filename().string()));
  const int64_t own = std::ssize(config.output.name);
  if (longest - own >= limit) fail("The path of output.dir is too long for the run's files. Choose a shorter one.");
  if (longest > limit) {
    fail("output.name has ", own, " bytes, but the exports' names are ", longest - own,
         " longer, and the limit in output.dir is ", limit, ". Shorten it to ", limit - (longest - own), " bytes.");
  }
  for (const fs::path& part : config.output.dir) {
    if (std::ssize(part.native()) > NAME_MAX)
      fail("output.dir has a folder name of ", part.native().size(), " bytes, and the limit is ", NAME_MAX,
           ". Shorten it.");
  }
}

bool has_exports(const Config& config, int64_t step) {
  return std::ranges::all_of(export_names(config, step),
                             [&](const fs::path& name) { return fs::exists(config.output.dir / name); });
}

fs::path sample_name(const Config& config, int64_t step, size_t prompt) {
  return concat("samples/", config.output.name, "-", padded(step), "-", prompt + 1, ".png");
}

bool has_samples(const Config& config, int64_t step) {
  for (size_t prompt = 0; prompt < config.sample.prompts.size(); ++prompt) {
    if (!fs::exists(config.output.dir / sample_name(config, step, prompt))) return false;
  }
  return true;
}

void write_exports(const Plan& plan, const OpenedModel& opened, int64_t step, Weights which, RunFolder& folder) {
  const Metadata metadata = metadata_for(plan, opened.info(), step);
  for (const ExportForm& form : export_forms(plan.config)) {
    folder.add(step, export_name(plan.config, step, which, form),
               [&](const fs::path& path) { form.write(path, opened, plan.export_type(), metadata); });
  }
}

}  // namespace gesso
