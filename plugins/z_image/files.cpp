#include "files.h"

#include <gesso/parts/flow_model.h>
#include <gesso/parts/layout.h>

namespace z_image {

using namespace gesso;

// Lumina 2 has the same names, but for the learned fill.
bool is_single_file(const ModelFiles& files) { return parts::denoiser_has(files, "cap_pad_token"); }

void describe_single_file(ModelFiles& files, bool turbo) {
  if (files.single_file() == nullptr) return;
  const StoredTensors stored = parts::denoiser_tensors(*files.single_file());
  const int64_t width = stored.size("cap_embedder.1.weight");
  const char* patches = stored.has("x_embedder.weight") ? "x_embedder.weight" : "all_x_embedder.2-1.weight";
  parts::describe_flow_folder(files, stored,
                              {.pipeline = "ZImagePipeline",
                               .denoiser = "ZImageTransformer2DModel",
                               .encoder = "Qwen3Model",
                               .vae = "AutoencoderKL",
                               .denoiser_config = {{"dim", width},
                                                   {"n_heads", width / 128},
                                                   {"n_kv_heads", width / 128},
                                                   {"n_layers", stored.count("layers.")},
                                                   {"n_refiner_layers", stored.count("noise_refiner.")},
                                                   {"in_channels", stored.size(patches, 1) / 4},
                                                   {"cap_feat_dim", stored.size("cap_embedder.1.weight", 1)},
                                                   {"axes_lens", "[1536, 512, 512]"}},
                               .scheduler_config = {{"shift", turbo ? 3.0 : 6.0}}});
}

NetworkSpec denoiser_spec() {
  std::vector<parts::Layout::Rule> rules{{"all_x_embedder.2-1", "x_embedder"}, {"all_final_layer.2-1", "final_layer"}};
  for (const char* blocks : {"noise_refiner", "context_refiner", "layers"}) {
    for (const auto& [ours, theirs] : {std::pair("to_q", "qkv"),
                                       {"to_k", "qkv"},
                                       {"to_v", "qkv"},
                                       {"to_out.0", "out"},
                                       {"norm_q", "q_norm"},
                                       {"norm_k", "k_norm"}})
      rules.push_back({concat(blocks, ".#.attention.", ours), concat(blocks, ".#.attention.", theirs)});
  }
  return {.folder = "transformer",
          .adapter_prefix = "lora_unet",
          .single_file_prefix = "",
          .known_name =
              [](const std::string& name) { return name == "norm_final.weight" ? std::nullopt : std::optional(name); },
          .original = parts::Layout(std::move(rules))};
}

}  // namespace z_image
