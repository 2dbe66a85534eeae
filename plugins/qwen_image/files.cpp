#include "files.h"

#include <gesso/parts/flow_model.h>

namespace qwen_image {

using namespace gesso;

bool is_single_file(const ModelFiles& files) {
  return parts::denoiser_has(files, "transformer_blocks.0.img_mod.1.weight");
}

void describe_single_file(ModelFiles& files) {
  if (files.single_file() == nullptr) return;
  const StoredTensors stored = parts::denoiser_tensors(*files.single_file());
  if (stored.has("__index_timestep_zero__"))
    fail(stored.files[0].string(), " is Qwen-Image-Edit, which Gesso does not support. Use Qwen-Image.");
  parts::describe_flow_folder(files, stored,
                              {.pipeline = "QwenImagePipeline",
                               .denoiser = "QwenImageTransformer2DModel",
                               .encoder = "Qwen2_5_VLForConditionalGeneration",
                               .vae = "AutoencoderKLQwenImage",
                               .denoiser_config = {{"num_attention_heads", stored.size("img_in.weight") / 128},
                                                   {"num_layers", stored.count("transformer_blocks.")},
                                                   {"in_channels", stored.size("img_in.weight", 1)},
                                                   {"out_channels", stored.size("proj_out.weight") / 4},
                                                   {"joint_attention_dim", stored.size("txt_in.weight", 1)}},
                               .scheduler_config = {{"use_dynamic_shifting", true},
                                                    {"max_image_seq_len", int64_t{8192}},
                                                    {"max_shift", 0.9},
                                                    {"shift_terminal", 0.02}}});
}

// The single file has diffusers' names.
NetworkSpec denoiser_spec() {
  return {.folder = "transformer", .adapter_prefix = "lora_unet", .single_file_prefix = ""};
}

}  // namespace qwen_image
