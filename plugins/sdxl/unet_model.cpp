#include "unet_model.h"

#include <gesso/buffers.h>
#include <gesso/family_extensions.h>
#include <gesso/parts/text_encoders.h>
#include <gesso/prediction.h>

#include "files.h"
#include "prediction.h"

namespace sdxl {

using namespace gesso;

int64_t chunk_count(const Options& options) {
  constexpr int64_t chunk = 77;
  return (parts::token_count(options, chunk, 20 * chunk) + chunk - 1) / chunk;
}

UnetModel::UnetModel(Generation generation, Encoders encoders, ModelFiles& files, const Options& options,
                     Networks& networks)
    : encoders_(std::move(encoders)),
      sizes_(files.config("unet/config.json"), generation),
      prediction_origin_(settle_prediction(files, options)),
      process_(files.config("scheduler/scheduler_config.json")),
      vae_({.scaling = generation == Generation::sdxl ? 0.13025 : 0.18215, .single_file_prefix = "first_stage_model."},
           files, options, networks),
      unet_(networks.add(denoiser_spec(sizes_)), sizes_) {
  const ConfigFile config = files.config("unet/config.json");
  int64_t text = 0;
  for (const auto& encoder : encoders_)
    text += files.config(encoder->folder() + "/config.json").size("hidden_size", 512);
  config.require("in_channels", sizes_.channels, vae_.channels(), "the VAE");
  config.require("cross_attention_dim", sizes_.text, text, encoders_.size() == 1 ? "CLIP-L" : "the two CLIPs");
}

const void* UnetModel::extension(std::string_view name) const {
  static constexpr AdapterPaths of_sd15 = AdapterPaths::declared;  // as sd-scripts has always written them
  if (name == adapter_paths && !sizes_.xl) return &of_sd15;
  if (name == takes_row_gaps) return this;
  return name == prediction_origin ? prediction_origin_.c_str() : nullptr;
}

std::vector<const TextEncoder*> UnetModel::text_encoders() const {
  std::vector<const TextEncoder*> all;
  std::ranges::transform(encoders_, std::back_inserter(all), [](const auto& encoder) { return encoder.get(); });
  return all;
}

Tensor UnetModel::sample(const SampleRequest& request) const {
  return process_.sample(request.noise(vae_.latent_shape(request)), request, parts::guided(*this, request));
}

ModelInfo UnetModel::completed(ModelInfo info) const {
  const bool v = process_.predicts_v();
  if (v) info.name += concat(" (v-prediction", process_.zero_terminal_snr() ? ", zero terminal SNR)" : ")");
  info.size_multiple = vae_.reduction();
  info.samplers = process_.samplers();
  info.sampling_steps = 50;
  info.uses_negative_prompt = true;
  info.target_presets = {{"default", {"*.attentions.*"}}, {"attention", {"*.attn?.*"}}};
  info.metadata.insert({{"modelspec.prediction_type", v ? "v" : "epsilon"}, {"ss_network_module", "networks.lora"}});
  if (v) info.single_file_markers.emplace_back("v_pred");
  if (v && process_.zero_terminal_snr()) info.single_file_markers.emplace_back("ztsnr");
  return info;
}

std::vector<Option> UnetFamily::options_with(const Option& own) {
  std::vector<Option> all{parts::part_option("vae", "the VAE"), parts::part_option("clip_l", "CLIP-L"), own};
  std::ranges::copy(prediction_options(), std::back_inserter(all));
  return all;
}

}  // namespace sdxl
