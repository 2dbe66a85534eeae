#include "files.h"

#include <gesso/parts/flow_model.h>
#include <gesso/parts/layout.h>

namespace krea2 {

using namespace gesso;

namespace {

/// A matrix of one row, which a GGUF may hold as a vector.
constexpr const char* projector = "txtfusion.projector.weight";

parts::Layout original_layout() {
  std::vector<parts::Layout::Rule> rules{
      {"img_in", "first"},
      {"time_embed.linear_1", "tmlp.0"},
      {"time_embed.linear_2", "tmlp.2"},
      {"time_mod_proj", "tproj.1"},
      {"text_fusion.projector", "txtfusion.projector"},
      {"txt_in.norm.weight", "txtmlp.0.scale"},
      {"txt_in.linear_1", "txtmlp.1"},
      {"txt_in.linear_2", "txtmlp.3"},
      {"final_layer.linear", "last.linear"},
      {"final_layer.norm.weight", "last.norm.scale"},
      {"final_layer.scale_shift_table", "last.modulation.lin"},
      {"transformer_blocks.#.scale_shift_table", "blocks.#.mod.lin", Original::Form::flat}};
  for (const auto& [our_blocks, their_blocks] : {std::pair("transformer_blocks", "blocks"),
                                                 {"text_fusion.layerwise_blocks", "txtfusion.layerwise_blocks"},
                                                 {"text_fusion.refiner_blocks", "txtfusion.refiner_blocks"}}) {
    for (const auto& [ours, theirs] : {std::pair("ff", "mlp"),
                                       {"norm1.weight", "prenorm.scale"},
                                       {"norm2.weight", "postnorm.scale"},
                                       {"attn.to_q", "attn.wq"},
                                       {"attn.to_k", "attn.wk"},
                                       {"attn.to_v", "attn.wv"},
                                       {"attn.to_out.0", "attn.wo"},
                                       {"attn.to_gate", "attn.gate"},
                                       {"attn.norm_q.weight", "attn.qknorm.qnorm.scale"},
                                       {"attn.norm_k.weight", "attn.qknorm.knorm.scale"}})
      rules.push_back({concat(our_blocks, ".#.", ours), concat(their_blocks, ".#.", theirs)});
  }
  return parts::Layout(std::move(rules));
}

/// Some repacks have two more matrices in the last layer, which nothing reads.
std::optional<std::string> known_name(const std::string& name) {
  return name == "last.up.weight" || name == "last.down.weight" ? std::nullopt : std::optional(name);
}

}  // namespace

bool is_single_file(const ModelFiles& files) { return parts::denoiser_has(files, projector); }

void describe_single_file(ModelFiles& files, bool turbo) {
  if (files.single_file() == nullptr) return;
  const StoredTensors stored = parts::denoiser_tensors(*files.single_file());
  const StoredTensors block = stored.under("blocks.0.");
  const StoredTensors fusion = stored.under("txtfusion.refiner_blocks.0.");
  const auto heads = [](const StoredTensors& of, const char* matrix) {
    return of.size(matrix) / std::max<int64_t>(1, of.size("attn.qknorm.qnorm.scale"));
  };
  parts::describe_flow_folder(
      files, stored,
      {.pipeline = "Krea2Pipeline",
       .denoiser = "Krea2Transformer2DModel",
       .encoder = "Qwen3VLModel",
       .vae = "AutoencoderKLQwenImage",
       .denoiser_config = {{"in_channels", stored.size("first.weight", 1)},
                           {"num_layers", stored.count("blocks.")},
                           {"num_attention_heads", heads(block, "attn.wq.weight")},
                           {"num_key_value_heads", heads(block, "attn.wk.weight")},
                           {"intermediate_size", block.size("mlp.up.weight")},
                           {"timestep_embed_dim", stored.size("tmlp.0.weight", 1)},
                           {"text_hidden_dim", stored.size("txtmlp.1.weight", 1)},
                           {"num_text_layers",
                            stored.size(projector) == 1 ? stored.size(projector, 1) : stored.size(projector)},
                           {"text_num_attention_heads", heads(fusion, "attn.wq.weight")},
                           {"text_num_key_value_heads", heads(fusion, "attn.wk.weight")},
                           {"text_intermediate_size", fusion.size("mlp.up.weight")},
                           {"num_layerwise_text_blocks", stored.count("txtfusion.layerwise_blocks.")},
                           {"num_refiner_text_blocks", stored.count("txtfusion.refiner_blocks.")}},
       .scheduler_config = {{"use_dynamic_shifting", true}, {"max_image_seq_len", int64_t{6400}}},
       .index = {{"is_distilled", turbo}}});
}

NetworkSpec denoiser_spec() {
  return {.folder = "transformer",
          .adapter_prefix = "lora_unet",
          .single_file_prefix = "",
          .known_name = known_name,
          .original = original_layout()};
}

}  // namespace krea2
