#include <gesso/buffers.h>
#include <gesso/parts/flow_model.h>

namespace gesso::parts {

FlowModel::FlowModel(std::unique_ptr<TextEncoder> encoder, Autoencoder vae, const ConfigFile& scheduler)
    : encoder_(std::move(encoder)),
      vae_(std::move(vae)),
      shift_(flow_shift({"scheduler/scheduler_config.json", scheduler.dump(R"({"shift_terminal": null})")})),
      terminal_(scheduler.number("shift_terminal", 0)) {}

const void* FlowModel::extension(std::string_view name) const { return name == takes_row_gaps ? this : nullptr; }

double FlowModel::shift(int64_t width, int64_t height) const {
  const int64_t side = 2 * vae_.reduction();
  return shift_((width / side) * (height / side));
}

Tensor FlowModel::sample(const SampleRequest& request) const {
  return flow_euler(request.noise(vae_.latent_shape(request)), shift(request.width, request.height),
                    1 / static_cast<double>(request.steps), terminal_, request, guide(request));
}

ModelInfo FlowModel::completed(ModelInfo info) const {
  info.size_multiple = 2 * vae_.reduction();
  info.timesteps = "logit_normal";
  info.samplers = {"euler"};
  info.uses_negative_prompt = true;
  info.default_negative_prompt = info.default_negative_prompt.value_or("");
  return info;
}

Tensor FlowModel::text_mask(const Conditioning& given) const {
  const auto found = given.find(encoder_->folder() + ".mask");
  return found == given.end() ? Tensor() : found->second;
}

Tensor key_mask(const Tensor& text_mask, int64_t before, int64_t after) {
  if (!text_mask.defined()) return {};
  return at::constant_pad_nd(text_mask, {before, after}, 1).unsqueeze(1).unsqueeze(1);
}

void describe_flow_folder(ModelFiles& files, const StoredTensors& denoiser, FlowFolder folder) {
  const std::string scheduler = "FlowMatchEulerDiscreteScheduler";
  files.locate("transformer", denoiser);
  folder.denoiser_config.emplace_back("_class_name", folder.denoiser);
  files.describe("transformer/config.json", json_object(folder.denoiser_config));
  folder.scheduler_config.emplace_back("_class_name", scheduler);
  files.describe("scheduler/scheduler_config.json", json_object(folder.scheduler_config));
  if (folder.pipeline.empty()) return;
  const auto from = [](const char* library, const std::string& name) {
    return json_list(std::vector<std::string>{library, name});
  };
  folder.index.insert(folder.index.end(), {{"_class_name", folder.pipeline},
                                           {"scheduler", from("diffusers", scheduler)},
                                           {"transformer", from("diffusers", folder.denoiser)},
                                           {"vae", from("diffusers", folder.vae)},
                                           {"text_encoder", from("transformers", folder.encoder)},
                                           {"tokenizer", from("transformers", "Qwen2Tokenizer")}});
  files.describe("model_index.json", json_object(folder.index));
}

}  // namespace gesso::parts
