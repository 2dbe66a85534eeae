#include "checkpoint/export.h"

#include <gesso/version.h>

#include "files/atomic_write.h"
#include "files/safetensors.h"
#include "model/lora.h"

namespace gesso {
namespace {

Metadata lora_metadata(const Plan& plan, const LoraSettings& lora, const ModelInfo& info, int64_t step) {
  const int64_t resolution = plan.config.data[0].resolution.value_or(info.resolution);
  Metadata metadata{{"format", "pt"},
                    {"software", "Gesso " GESSO_VERSION},
                    {"modelspec.sai_model_spec", "1.0.1"},
                    {"modelspec.title", plan.config.output.name},
                    {"modelspec.resolution", concat(resolution, "x", resolution)},
                    {"ss_output_name", plan.config.output.name},
                    {"ss_network_dim", concat(lora.rank)},
                    {"ss_network_alpha", concat(lora.alpha)},
                    {"ss_steps", concat(step)}};
  metadata.insert(info.adapter_metadata.begin(), info.adapter_metadata.end());
  return metadata;
}

void copy_files(const fs::path& from, const fs::path& to, bool with_weights) {
  make_folder(to);
  for (const fs::path& file : fs::directory_iterator(from)) {
    const bool weights = file.filename().string().find(".safetensors") != std::string::npos;
    if (!fs::is_regular_file(file) || (weights && !with_weights) || file.extension() == ".bin") continue;
    clone_file(file, to / file.filename());
  }
}

/// The parts that model_index.json lists, with the trained denoiser in place of the old one.
void write_model(const fs::path& folder, const Pipeline& pipeline, at::ScalarType type) {
  const Network& denoiser = pipeline.network(Role::denoiser);
  write_folder(folder, [&](const fs::path& temporary) {
    write_file(temporary / "model_index.json", MappedFile(pipeline.root() / "model_index.json").bytes());
    const ConfigFile index(temporary / "model_index.json");
    for (const fs::path& part : fs::directory_iterator(pipeline.root())) {
      const std::string name = part.filename();
      if (fs::is_directory(part) && index.has(name)) copy_files(part, temporary / name, name != denoiser.spec.folder);
    }
    write_safetensors(temporary / denoiser.spec.folder / "diffusion_pytorch_model.safetensors",
                      stored_tensors(denoiser), {{"format", "pt"}}, type);
  });
}

}  // namespace

std::vector<fs::path> export_names(const Config& config, int64_t step) {
  const std::string stem = concat("exports/", config.output.name, "-", padded(step));
  if (!config.lora) return {stem};
  return {stem + ".safetensors", stem + ".diffusers.safetensors"};
}

bool has_exports(const Config& config, int64_t step) {
  return std::ranges::all_of(export_names(config, step),
                             [&](const fs::path& name) { return fs::exists(config.output.dir / name); });
}

void write_exports(const Plan& plan, const Pipeline& pipeline, int64_t step, RunFolder& folder) {
  const std::vector<fs::path> names = export_names(plan.config, step);
  if (!plan.config.lora) {
    folder.add(step, names[0], [&](const fs::path& path) { write_model(path, pipeline, plan.export_type()); });
    return;
  }
  const Network& denoiser = pipeline.network(Role::denoiser);
  const Metadata metadata = lora_metadata(plan, *plan.config.lora, pipeline.info(), step);
  const auto add = [&](const fs::path& name, const TensorMap& tensors) {
    folder.add(step, name,
               [&](const fs::path& path) { write_safetensors(path, tensors, metadata, plan.export_type()); });
  };
  add(names[0], kohya_tensors(denoiser, plan.config.lora->alpha));
  add(names[1], diffusers_tensors(denoiser));
}

}  // namespace gesso
