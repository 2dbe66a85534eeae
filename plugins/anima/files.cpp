#include "files.h"

#include <gesso/parts/flow_model.h>
#include <gesso/parts/layout.h>

namespace anima {

using namespace gesso;
using parts::json_object;

namespace {

constexpr const char* index_file = "modular_model_index.json";

parts::Layout original_layout() {
  std::vector<parts::Layout::Rule> rules{{"patch_embed.proj", "x_embedder.proj.1"},
                                         {"time_embed.t_embedder", "t_embedder.1"},
                                         {"time_embed.norm", "t_embedding_norm"},
                                         {"norm_out.linear_1", "final_layer.adaln_modulation.1"},
                                         {"norm_out.linear_2", "final_layer.adaln_modulation.2"},
                                         {"proj_out", "final_layer.linear"}};
  const auto add = [&](const std::string& ours, const std::string& theirs) {
    rules.push_back({"transformer_blocks.#." + ours, "blocks.#." + theirs});
  };
  add("ff.net.0.proj", "mlp.layer1");
  add("ff.net.2", "mlp.layer2");
  for (int number = 1; const std::string branch : {"self_attn", "cross_attn", "mlp"}) {
    for (const int layer : {1, 2})
      add(concat("norm", number, ".linear_", layer), concat("adaln_modulation_", branch, ".", layer));
    for (const auto& [ours, theirs] : {std::pair("to_q", "q_proj"),
                                       {"to_k", "k_proj"},
                                       {"to_v", "v_proj"},
                                       {"to_out.0", "output_proj"},
                                       {"norm_q", "q_norm"},
                                       {"norm_k", "k_norm"}}) {
      if (branch != "mlp") add(concat("attn", number, ".", ours), concat(branch, ".", theirs));
    }
    ++number;
  }
  return parts::Layout(std::move(rules));
}

/// Some trainers also save the tables of the rotations.
std::optional<std::string> known_name(const std::string& name) {
  return name.starts_with("pos_embedder.") || name.starts_with("rotary_emb.") ? std::nullopt : std::optional(name);
}

std::string conditioner_config(const StoredTensors& stored) {
  const int64_t width = stored.size("embed.weight", 1);
  return json_object(
      {{"_class_name", "AnimaTextConditioner"},
       {"source_dim", stored.size("blocks.0.cross_attn.k_proj.weight", 1)},
       {"target_dim", width},
       {"model_dim", width},
       {"num_layers", stored.count("blocks.")},
       {"num_attention_heads", width / std::max<int64_t>(1, stored.size("blocks.0.self_attn.q_norm.weight"))},
       {"target_vocab_size", stored.size("embed.weight")}});
}

/// diffusers takes a part from the folder if it is there, and otherwise from the hub.
std::string modular_index() {
  parts::JsonFields fields{{"_class_name", pipeline}, {"_blocks_class_name", "AnimaAutoBlocks"}};
  for (const auto& [part, library, name] : {std::array{"scheduler", "diffusers", "FlowMatchEulerDiscreteScheduler"},
                                            {"transformer", "diffusers", "CosmosTransformer3DModel"},
                                            {conditioner_folder, "diffusers", "AnimaTextConditioner"},
                                            {"vae", "diffusers", "AutoencoderKLQwenImage"},
                                            {"text_encoder", "transformers", "Qwen3Model"},
                                            {"tokenizer", "transformers", "Qwen2Tokenizer"},
                                            {"t5_tokenizer", "transformers", "T5Tokenizer"}}) {
    const std::string type = concat("[\"", library, "\", \"", name, "\"");
    const std::string place =
        json_object({{"pretrained_model_name_or_path", hub_id}, {"subfolder", part}, {"type_hint", type + "]"}});
    fields.emplace_back(part, concat(type, ", ", place, "]"));
  }
  return json_object(fields);
}

}  // namespace

bool is_single_file(const ModelFiles& files) { return parts::denoiser_has(files, "llm_adapter.embed.weight"); }

void describe_single_file(ModelFiles& files) {
  if (files.single_file() == nullptr) return;
  const StoredTensors whole = parts::denoiser_tensors(*files.single_file());
  const StoredTensors stored = whole.without({"llm_adapter."});
  const int64_t channels = stored.size("final_layer.linear.weight") / 4;
  parts::describe_flow_folder(
      files, stored,
      {.denoiser = "CosmosTransformer3DModel",
       .denoiser_config = {{"num_attention_heads", stored.size("x_embedder.proj.1.weight") / 128},
                           {"num_layers", stored.count("blocks.")},
                           {"in_channels", channels},
                           {"out_channels", channels},
                           {"text_embed_dim", stored.size("blocks.0.cross_attn.k_proj.weight", 1)},
                           {"adaln_lora_dim", stored.size("final_layer.adaln_modulation.1.weight")},
                           {"rope_scale", "[1.0, 4.0, 4.0]"},
                           {"extra_pos_embed_type", {}}},
       .scheduler_config = {{"shift", 3.0}}});
  files.locate(conditioner_folder, whole.under("llm_adapter."));
  files.describe(concat(conditioner_folder, "/config.json"), conditioner_config(whole.under("llm_adapter.")));
  files.describe(index_file, modular_index());
}

std::string pipeline_class(const ModelFiles& files) {
  return files.has(index_file) ? files.config(index_file).text("_class_name", "") : parts::pipeline_class(files);
}

NetworkSpec denoiser_spec() {
  return {.folder = "transformer",
          .adapter_prefix = "lora_unet",
          .single_file_prefix = "net.",
          .known_name = known_name,
          .original = original_layout()};
}

NetworkSpec conditioner_spec() {
  return {.role = Role::text_encoder,
          .folder = conditioner_folder,
          .adapter_prefix = "lora_unet_llm_adapter",
          .single_file_prefix = "net.llm_adapter.",
          .known_name = known_name};
}

}  // namespace anima
