#include "files.h"

#include <gesso/parts/layout.h>
#include <gesso/parts/single_file.h>

#include <cmath>

namespace sd3 {

using namespace gesso;
using parts::json_object;

namespace {

parts::Layout original_layout(int64_t depth) {
  constexpr auto swapped = Original::Form::halves_swapped;
  std::vector<parts::Layout::Rule> rules{
      {"pos_embed.pos_embed", "pos_embed"},
      {"pos_embed.proj", "x_embedder.proj"},
      {"time_text_embed.timestep_embedder.linear_1", "t_embedder.mlp.0"},
      {"time_text_embed.timestep_embedder.linear_2", "t_embedder.mlp.2"},
      {"time_text_embed.text_embedder.linear_1", "y_embedder.mlp.0"},
      {"time_text_embed.text_embedder.linear_2", "y_embedder.mlp.2"},
      {"norm_out.linear", "final_layer.adaLN_modulation.1", swapped},
      {"proj_out", "final_layer.linear"},
      {concat("transformer_blocks.", depth - 1, ".norm1_context.linear"),
       concat("joint_blocks.", depth - 1, ".context_block.adaLN_modulation.1"), swapped}};
  const auto add = [&](const std::string& ours, const std::string& theirs) {
    rules.push_back({"transformer_blocks.#." + ours, "joint_blocks.#." + theirs});
  };
  for (const std::string part : {"q", "k", "v"}) {
    for (const std::string attention : {"attn", "attn2"}) {
      add(concat(attention, ".to_", part), concat("x_block.", attention, ".qkv"));
      add(concat(attention, ".norm_", part), concat("x_block.", attention, ".ln_", part));
    }
    add(concat("attn.add_", part, "_proj"), "context_block.attn.qkv");
    add("attn.norm_added_" + part, "context_block.attn.ln_" + part);
  }
  add("attn.to_out.0", "x_block.attn.proj");
  add("attn2.to_out.0", "x_block.attn2.proj");
  add("attn.to_add_out", "context_block.attn.proj");
  for (const auto& [suffix, side] : {std::pair("", "x_block"), {"_context", "context_block"}}) {
    add(concat("norm1", suffix, ".linear"), concat(side, ".adaLN_modulation.1"));
    add(concat("ff", suffix, ".net.0.proj"), concat(side, ".mlp.fc1"));
    add(concat("ff", suffix, ".net.2"), concat(side, ".mlp.fc2"));
  }
  return parts::Layout(std::move(rules));
}

std::string transformer_config(const StoredTensors& stored) {
  constexpr int64_t head_width = 64;
  const int64_t width = stored.size("x_embedder.proj.weight");
  const int64_t depth = stored.count("joint_blocks.");
  Shape dual;
  for (int64_t i = 0; i < depth; ++i) {
    if (stored.has_under(concat("joint_blocks.", i, ".x_block.attn2."))) dual.push_back(i);
  }
  // ggml drops the leading side of one.
  const int64_t positions = stored.size("pos_embed", stored.size("pos_embed") == 1 ? 1 : 0);
  return json_object({{"_class_name", "SD3Transformer2DModel"},
                      {"attention_head_dim", head_width},
                      {"num_attention_heads", width / head_width},
                      {"caption_projection_dim", width},
                      {"num_layers", depth},
                      {"dual_attention_layers", parts::json_list(dual)},
                      {"qk_norm", stored.has("joint_blocks.0.x_block.attn.ln_q.weight") ? Value("rms_norm") : Value()},
                      {"in_channels", stored.size("x_embedder.proj.weight", 1)},
                      {"out_channels", stored.size("x_embedder.proj.weight", 1)},
                      {"joint_attention_dim", stored.size("context_embedder.weight", 1)},
                      {"pooled_projection_dim", stored.size("y_embedder.mlp.0.weight", 1)},
                      {"pos_embed_max_size", static_cast<int64_t>(std::sqrt(positions))}});
}

}  // namespace

bool is_single_file(const ModelFiles& files) {
  return files.single_file() != nullptr &&
         parts::denoiser_tensors(*files.single_file()).has_under("joint_blocks.0.x_block.");
}

void describe_single_file(ModelFiles& files, bool with_t5) {
  if (files.single_file() == nullptr) return;
  const StoredTensors stored = parts::denoiser_tensors(*files.single_file());
  files.locate("transformer", stored);
  files.describe("transformer/config.json", transformer_config(stored));
  files.describe("scheduler/scheduler_config.json",
                 json_object({{"_class_name", "FlowMatchEulerDiscreteScheduler"}, {"shift", 3.0}}));
  files.describe("model_index.json",
                 json_object({{"_class_name", "StableDiffusion3Pipeline"},
                              {"scheduler", R"(["diffusers", "FlowMatchEulerDiscreteScheduler"])"},
                              {"transformer", R"(["diffusers", "SD3Transformer2DModel"])"},
                              {"vae", R"(["diffusers", "AutoencoderKL"])"},
                              {"text_encoder", R"(["transformers", "CLIPTextModelWithProjection"])"},
                              {"text_encoder_2", R"(["transformers", "CLIPTextModelWithProjection"])"},
                              {"text_encoder_3", with_t5 ? R"(["transformers", "T5EncoderModel"])" : "[null, null]"},
                              {"tokenizer", R"(["transformers", "CLIPTokenizer"])"},
                              {"tokenizer_2", R"(["transformers", "CLIPTokenizer"])"},
                              {"tokenizer_3", with_t5 ? R"(["transformers", "T5TokenizerFast"])" : "[null, null]"}}));
}

NetworkSpec denoiser_spec(int64_t depth) {
  return {.folder = "transformer",
          .adapter_prefix = "lora_unet",
          .single_file_prefix = "model.diffusion_model.",
          .original = original_layout(depth)};
}

}  // namespace sd3
