#include "files.h"

#include <gesso/parts/layout.h>
#include <gesso/parts/single_file.h>

namespace flux {

using namespace gesso;
using parts::json_object;

namespace {

parts::Layout original_layout(Generation generation) {
  const bool first = generation == Generation::flux1;
  std::vector<parts::Layout::Rule> rules{
      {"x_embedder", "img_in"},
      {"context_embedder", "txt_in"},
      {"double_stream_modulation_img.linear", "double_stream_modulation_img.lin"},
      {"double_stream_modulation_txt.linear", "double_stream_modulation_txt.lin"},
      {"single_stream_modulation.linear", "single_stream_modulation.lin"},
      {"norm_out.linear", "final_layer.adaLN_modulation.1", Original::Form::halves_swapped},
      {"proj_out", "final_layer.linear"}};
  const std::string embedders = first ? "time_text_embed." : "time_guidance_embed.";
  for (const auto& [ours, theirs] :
       {std::pair("timestep", "time_in"), {"guidance", "guidance_in"}, {"text", "vector_in"}}) {
    rules.push_back({concat(embedders, ours, "_embedder.linear_1"), concat(theirs, ".in_layer")});
    rules.push_back({concat(embedders, ours, "_embedder.linear_2"), concat(theirs, ".out_layer")});
  }

  for (const auto& [names, side] : {std::pair(image_names, "img"), {text_names, "txt"}}) {
    const auto add = [&, stream = side](const std::string& ours, const char* theirs) {
      rules.push_back({"transformer_blocks.#." + ours, concat("double_blocks.#.", stream, "_", theirs)});
    };
    add(concat(names.modulation, ".linear"), "mod.lin");
    for (const char* part : {names.q, names.k, names.v}) add(concat("attn.", part), "attn.qkv");
    add(concat("attn.", names.q_norm, ".weight"), "attn.norm.query_norm.scale");
    add(concat("attn.", names.k_norm, ".weight"), "attn.norm.key_norm.scale");
    add(concat("attn.", names.out), "attn.proj");
    add(concat(names.mlp, first ? ".net.0.proj" : ".linear_in"), "mlp.0");
    add(concat(names.mlp, first ? ".net.2" : ".linear_out"), "mlp.2");
  }

  const auto add = [&](const std::string& ours, const std::string& theirs) {
    rules.push_back({"single_transformer_blocks.#." + ours, "single_blocks.#." + theirs});
  };
  add("norm.linear", "modulation.lin");
  for (const char* part : {"attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp", "attn.to_qkv_mlp_proj"})
    add(part, "linear1");
  add("attn.norm_q.weight", "norm.query_norm.scale");
  add("attn.norm_k.weight", "norm.key_norm.scale");
  add(first ? "proj_out" : "attn.to_out", "linear2");
  return parts::Layout(std::move(rules));
}

/// ComfyUI may save the q and k norms as "weight".
std::string usual_name(std::string name) {
  if (name.ends_with("query_norm.weight") || name.ends_with("key_norm.weight"))
    name.replace(name.rfind('.'), name.size(), ".scale");
  return name;
}

/// Than it has outputs, as Fill has.
bool has_more_inputs(const StoredTensors& stored) {
  const std::string output = "final_layer.linear.weight";
  return stored.has(output) && stored.size("img_in.weight", 1) > stored.size(output);
}

std::string transformer_config(const StoredTensors& stored, Generation generation) {
  // The rotary axes are not stored, and are only known for heads of this width.
  constexpr int64_t head_width = 128;
  const int64_t width = stored.size("img_in.weight");
  const bool first = generation == Generation::flux1;
  std::vector<std::pair<std::string, Value>> fields{
      {"_class_name", first ? "FluxTransformer2DModel" : "Flux2Transformer2DModel"},
      {"attention_head_dim", head_width},
      {"num_attention_heads", width / head_width},
      {"num_layers", stored.count("double_blocks.")},
      {"num_single_layers", stored.count("single_blocks.")},
      {"in_channels", stored.size("img_in.weight", 1)},
      {"joint_attention_dim", stored.size("txt_in.weight", 1)},
      {"guidance_embeds", stored.has_under("guidance_in.")}};
  if (has_more_inputs(stored)) fields.emplace_back("out_channels", stored.size("final_layer.linear.weight"));
  if (first) fields.emplace_back("pooled_projection_dim", stored.size("vector_in.in_layer.weight", 1));
  return json_object(fields);
}

std::string model_index(const StoredTensors& stored, Generation generation, bool distilled) {
  const bool guided = stored.has_under("guidance_in.");
  const auto from_transformers = [](const char* name) { return concat(R"(["transformers", ")", name, "\"]"); };
  std::vector<std::pair<std::string, Value>> fields{
      {"scheduler", R"(["diffusers", "FlowMatchEulerDiscreteScheduler"])"}};
  if (generation == Generation::flux1) {
    fields.insert(fields.end(), {{"_class_name", has_more_inputs(stored) ? "FluxFillPipeline" : "FluxPipeline"},
                                 {"transformer", R"(["diffusers", "FluxTransformer2DModel"])"},
                                 {"vae", R"(["diffusers", "AutoencoderKL"])"},
                                 {"text_encoder", from_transformers("CLIPTextModel")},
                                 {"text_encoder_2", from_transformers("T5EncoderModel")},
                                 {"tokenizer", from_transformers("CLIPTokenizer")},
                                 {"tokenizer_2", from_transformers("T5TokenizerFast")}});
    return json_object(fields);
  }
  fields.insert(fields.end(),
                {{"_class_name", guided ? "Flux2Pipeline" : "Flux2KleinPipeline"},
                 {"transformer", R"(["diffusers", "Flux2Transformer2DModel"])"},
                 {"vae", R"(["diffusers", "AutoencoderKLFlux2"])"},
                 {"text_encoder", from_transformers(guided ? "Mistral3ForConditionalGeneration" : "Qwen3ForCausalLM")},
                 {"tokenizer", from_transformers(guided ? "PixtralProcessor" : "Qwen2TokenizerFast")}});
  if (!guided) fields.emplace_back("is_distilled", distilled);
  return json_object(fields);
}

}  // namespace

std::optional<Generation> generation_of(const ModelFiles& files) {
  if (files.single_file() == nullptr) return std::nullopt;
  const StoredTensors stored = parts::denoiser_tensors(*files.single_file());
  if (stored.has_under("distilled_guidance_layer.")) {
    fail(stored.files[0].string(), " is a Chroma model, which Gesso does not support. Use FLUX.1 dev or schnell.");
  }
  if (stored.has("single_stream_modulation.lin.weight")) return Generation::flux2;
  return stored.has("img_in.weight") && stored.has("vector_in.in_layer.weight") ? std::optional(Generation::flux1)
                                                                                : std::nullopt;
}

void describe_single_file(ModelFiles& files, Generation generation, bool distilled) {
  if (files.single_file() == nullptr) return;
  const StoredTensors stored = parts::denoiser_tensors(*files.single_file());
  const bool shifts = stored.has_under("guidance_in.") || generation == Generation::flux2;
  files.locate("transformer", stored);
  files.describe("transformer/config.json", transformer_config(stored, generation));
  files.describe("model_index.json", model_index(stored, generation, distilled));
  files.describe("scheduler/scheduler_config.json", json_object({{"_class_name", "FlowMatchEulerDiscreteScheduler"},
                                                                 {"shift", shifts ? 3.0 : 1.0},
                                                                 {"use_dynamic_shifting", shifts}}));
}

NetworkSpec denoiser_spec(Generation generation) {
  return {.folder = "transformer",
          .adapter_prefix = "lora_unet",
          .single_file_prefix = "",
          .known_name = usual_name,
          .original = original_layout(generation)};
}

}  // namespace flux
