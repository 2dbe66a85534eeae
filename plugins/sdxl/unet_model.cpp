#include "unet_model.h"

#include <gesso/buffers.h>
#include <gesso/family_extensions.h>
#include <gesso/parts/single_file.h>
#include <gesso/parts/text_encoders.h>
#include <gesso/prediction.h>

#include "files.h"
#include "prediction.h"

namespace sdxl {

using namespace gesso;

namespace {

/// Marks a conditioning. The side network still runs, since a pass must use every block.
constexpr const char* unsteered = "unsteered";

std::optional<SideNetwork> side_network(const SideRequest* request, Task task, const Steered& steered,
                                        ModelFiles& files, Networks& networks) {
  if (request == nullptr) return std::nullopt;
  const bool controlnet = request->kind == controlnet_kind;
  if (task != Task::text_to_image) {
    fail("Gesso does not support a ", controlnet ? "ControlNet" : "T2I-Adapter", " on an ", name_of(task),
         " model. Use a text-to-image model, such as the base model.");
  }
  return (controlnet ? open_controlnet : open_t2i_adapter)(*request, steered, files, networks);
}

}  // namespace

int64_t chunk_count(const Options& options) {
  constexpr int64_t chunk = 77;
  return (parts::token_count(options, chunk, 20 * chunk) + chunk - 1) / chunk;
}

UnetModel::UnetModel(Generation generation, Encoders encoders, ModelFiles& files, const Options& options,
                     Networks& networks, const SideRequest* side)
    : encoders_(std::move(encoders)),
      prediction_origin_(settle_prediction(files, options)),
      process_(files.config("scheduler/scheduler_config.json")),
      vae_({.scaling = generation == Generation::sdxl ? 0.13025 : 0.18215, .single_file_prefix = "first_stage_model."},
           files, options, networks),
      input_(generation, vae_.channels(), files, options),
      side_(side_network(side, input_.task(), {.sizes = sizes(), .reduction = vae_.reduction()}, files, networks)),
      unet_(networks.add(denoiser_spec(sizes())), sizes()),
      images_(side_ ? ImageInputs{.use = ImageInputs::Use::control_pixels} : input_.images()) {
  const ConfigFile config = files.config("unet/config.json");
  int64_t text = 0;
  for (const auto& encoder : encoders_)
    text += files.config(encoder->folder() + "/config.json").size("hidden_size", 512);
  config.require("out_channels", sizes().out_channels, vae_.channels(), "the VAE");
  config.require("cross_attention_dim", sizes().text, text, encoders_.size() == 1 ? "CLIP-L" : "the two CLIPs");
}

const void* UnetModel::extension(std::string_view name) const {
  static constexpr AdapterPaths of_sd15 = AdapterPaths::declared;  // as sd-scripts has always written them
  if (name == adapter_paths && !sizes().xl) return &of_sd15;
  if (name == ImageInputs::name && images_) return &*images_;
  if (name == takes_row_gaps) return this;
  return name == prediction_origin ? prediction_origin_.c_str() : nullptr;
}

std::vector<const TextEncoder*> UnetModel::text_encoders() const {
  std::vector<const TextEncoder*> all;
  std::ranges::transform(encoders_, std::back_inserter(all), [](const auto& encoder) { return encoder.get(); });
  return all;
}

Tensor UnetModel::predict(const Tensor& noisy, const Tensor& time, const Conditioning& given) const {
  const Context told = context(time, given);
  Steering steering = side_ ? side_->steer((given.at(image_name(0)) + 1) / 2, noisy, told) : Steering();
  if (given.contains(unsteered)) steering = {};
  return unet_(input_.joined(noisy, given), told, std::move(steering)).to(at::kFloat);
}

Tensor UnetModel::sample(const SampleRequest& request) const {
  const Tensor noise = request.noise(vae_.latent_shape(request));
  SampleRequest drawn = input_.with_draws(request);
  if (side_ && !side_->steers_negative && drawn.negative) drawn.negative->try_emplace(unsteered);
  return process_.sample(noise, drawn, input_.guided(*this, drawn));
}

ModelInfo UnetModel::completed(ModelInfo info) const {
  const bool v = process_.predicts_v();
  if (input_.task() != Task::text_to_image) info.name += concat(" ", name_of(input_.task()));
  if (v) info.name += concat(" (v-prediction", process_.zero_terminal_snr() ? ", zero terminal SNR)" : ")");
  info.size_multiple = side_ ? side_->size_multiple : vae_.reduction();
  if (side_) info.timesteps = side_->timesteps;
  info.samplers = process_.samplers();
  info.sampling_steps = input_.task() == Task::editing ? 100 : 50;
  info.uses_negative_prompt = true;
  info.target_presets = {{"default", {"*.attentions.*"}},
                         {"attention", {"*.attn?.*"}},
                         {"convolutions", {"*.resnets.*", "*.downsamplers.*", "*.upsamplers.*"}}};
  info.metadata.insert({{"modelspec.prediction_type", v ? "v" : "epsilon"}, {"ss_network_module", "networks.lora"}});
  if (v) info.single_file_markers.emplace_back("v_pred");
  if (v && process_.zero_terminal_snr()) info.single_file_markers.emplace_back("ztsnr");
  return info;
}

const void* UnetFamily::extension(std::string_view wanted) const {
  return wanted == SideNetworks::name ? static_cast<const SideNetworks*>(this) : nullptr;
}

bool UnetFamily::recognises(const ModelFiles& files) const {
  const std::string pipeline = parts::pipeline_class(files);
  for (const Task task : {Task::text_to_image, Task::inpainting, Task::editing}) {
    if (pipeline == pipeline_of(generation_, task)) return true;
  }
  return generation_of(files) == generation_;
}

std::unique_ptr<Model> UnetFamily::open(ModelFiles& files, const Options& options, Networks& networks) const {
  return declare(files, options, networks, nullptr);
}

std::vector<std::string> UnetFamily::kinds() const {
  if (generation_ == Generation::sd15) return {controlnet_kind};
  return {controlnet_kind, t2i_adapter_kind};
}

std::string UnetFamily::kind_of(const StoredTensors& tensors) const {
  if (is_controlnet(tensors)) return controlnet_kind;
  return generation_ == Generation::sdxl && is_t2i_adapter(tensors) ? t2i_adapter_kind : "";
}

std::unique_ptr<Model> UnetFamily::open_with(const SideRequest& request, ModelFiles& files, const Options& options,
                                             Networks& networks) const {
  return declare(files, options, networks, &request);
}

SideNetworks::Start UnetFamily::start(const std::string& kind, const std::string& tensor) const {
  return kind == controlnet_kind ? controlnet_start(tensor) : Start::random;
}

std::vector<Option> UnetFamily::options_with(const Option& own) {
  std::vector<Option> all{parts::part_option("vae", "the VAE"), parts::part_option("clip_l", "CLIP-L"), own};
  std::ranges::copy(prediction_options(), std::back_inserter(all));
  all.push_back(image_guidance_option());
  return all;
}

}  // namespace sdxl
