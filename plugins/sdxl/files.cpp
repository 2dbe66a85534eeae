#include "files.h"

#include <gesso/parts/single_file.h>

#include "task.h"

namespace sdxl {

using namespace gesso;
using parts::json_list;
using parts::json_object;

namespace {

constexpr int64_t file_channels = 4;  ///< of the latents

std::string unet_config(const StoredTensors& stored, bool xl) {
  constexpr int64_t head_width = 64;
  const auto depth = [&](const std::string& stage) { return stored.count(stage + ".1.transformer_blocks."); };
  int64_t resnets = 0;
  while (stored.has(concat("input_blocks.", resnets + 1, ".0.in_layers.0.weight"))) ++resnets;

  Shape widths;
  Shape heads;
  std::vector<std::string> down_types;
  std::vector<std::string> up_types;
  std::string down_depths;
  std::string up_depths;
  int64_t text = 0;
  for (int64_t first = 0; stored.has_under(concat("input_blocks.", first + 1, ".")); first += resnets + 1) {
    const std::string stage = concat("input_blocks.", first + 1);
    widths.push_back(stored.size(stage + ".0.in_layers.2.weight"));
    heads.push_back(xl ? std::max<int64_t>(1, widths.back() / head_width) : 8);
    if (depth(stage) > 0) text = stored.size(stage + ".1.transformer_blocks.0.attn2.to_k.weight", 1);
    // diffusers wants a depth of 1 where there is no attention.
    const auto describe = [&](const char* stages, int64_t start, int64_t count, const char* type,
                              std::vector<std::string>& types, std::string& depths) {
      Shape row;
      for (int64_t i = 0; i < count; ++i) row.push_back(std::max<int64_t>(1, depth(concat(stages, start + i))));
      types.push_back(concat(depth(concat(stages, start)) > 0 ? "CrossAttn" : "", type));
      depths += concat(depths.empty() ? "[" : ", ", depths_json(row));
    };
    describe("input_blocks.", first + 1, resnets, "DownBlock2D", down_types, down_depths);
    describe("output_blocks.", first, resnets + 1, "UpBlock2D", up_types, up_depths);
  }
  if (widths.empty()) stored.size("input_blocks.1.0.in_layers.2.weight");

  const int64_t channels = stored.size("input_blocks.0.0.weight", 1);
  std::vector<std::pair<std::string, Value>> fields{
      {"_class_name", "UNet2DConditionModel"},
      {"sample_size", xl ? 128 : 64},
      {"in_channels", channels},
      {"block_out_channels", json_list(widths)},
      {"attention_head_dim", json_list(heads)},
      {"layers_per_block", resnets},
      {"down_block_types", json_list(down_types)},
      {"up_block_types", json_list(up_types)},
      {"mid_block_type", depth("middle_block") > 0 ? "UNetMidBlock2DCrossAttn" : "UNetMidBlock2D"},
      {"transformer_layers_per_block", down_depths + "]"},
      {"reverse_transformer_layers_per_block", up_depths + "]"},
      {"cross_attention_dim", text},
      {"use_linear_projection", xl}};
  if (!xl) return json_object(fields);
  fields.insert(fields.end(), {{"addition_embed_type", "text_time"},
                               {"addition_time_embed_dim", 256},
                               {"projection_class_embeddings_input_dim", stored.size("label_emb.0.0.weight", 1)}});
  return json_object(fields);
}

std::string scheduler_config(const char* name, bool xl) {
  std::vector<std::pair<std::string, Value>> fields{{"_class_name", name},           {"beta_schedule", "scaled_linear"},
                                                    {"beta_start", 0.00085},         {"beta_end", 0.012},
                                                    {"prediction_type", "epsilon"},  {"rescale_betas_zero_snr", false},
                                                    {"timestep_spacing", "leading"}, {"steps_offset", 1}};
  if (!xl) fields.insert(fields.end(), {{"skip_prk_steps", true}, {"set_alpha_to_one", false}, {"clip_sample", false}});
  return json_object(fields);
}

}  // namespace

std::optional<Generation> generation_of(const ModelFiles& files) {
  if (!parts::denoiser_has(files, "input_blocks.0.0.weight")) return std::nullopt;
  const StoredTensors* file = files.single_file();
  const StoredTensors stored = parts::denoiser_tensors(*file);
  const auto refuse = [&](const std::string& what) {
    fail(file->files[0].string(), " is ", what, ", which Gesso does not support. Use an SD 1.5 or SDXL base model.");
  };
  const bool xl = stored.has("label_emb.0.0.weight");
  const std::string keys = "middle_block.1.transformer_blocks.0.attn2.to_k.weight";
  if (!xl && stored.has(keys) && stored.size(keys, 1) == 1024) refuse("a Stable Diffusion 2 model");
  if (file->has_under("edm_")) refuse("an EDM model, such as Playground 2.5 or CosXL");
  if (xl && stored.size("label_emb.0.0.weight", 1) == 2560) refuse("the SDXL refiner");
  if (const int64_t channels = stored.size("input_blocks.0.0.weight", 1); !task_of(channels, file_channels))
    refuse(concat("a model with ", channels, " input channels, such as an upscaler or a depth model"));
  return xl ? Generation::sdxl : Generation::sd15;
}

void describe_single_file(ModelFiles& files, Generation generation) {
  if (files.single_file() == nullptr) return;
  const bool xl = generation == Generation::sdxl;
  const char* scheduler = xl ? "EulerDiscreteScheduler" : "PNDMScheduler";
  const StoredTensors stored = parts::denoiser_tensors(*files.single_file());
  files.locate("unet", stored);
  files.describe("unet/config.json", unet_config(stored, xl));
  files.describe("scheduler/scheduler_config.json", scheduler_config(scheduler, xl));
  const Task task = task_of(stored.size("input_blocks.0.0.weight", 1), file_channels).value_or(Task::text_to_image);
  std::vector<std::pair<std::string, Value>> index{
      {"_class_name", pipeline_of(generation, task)},
      {"scheduler", json_list(std::vector<std::string>{"diffusers", scheduler})},
      {"unet", R"(["diffusers", "UNet2DConditionModel"])"},
      {"vae", R"(["diffusers", "AutoencoderKL"])"},
      {"text_encoder", R"(["transformers", "CLIPTextModel"])"},
      {"tokenizer", R"(["transformers", "CLIPTokenizer"])"}};
  if (xl) {
    index.insert(index.end(), {{"force_zeros_for_empty_prompt", true},
                               {"text_encoder_2", R"(["transformers", "CLIPTextModelWithProjection"])"},
                               {"tokenizer_2", R"(["transformers", "CLIPTokenizer"])"}});
  } else {
    index.insert(index.end(), {{"safety_checker", "[null, null]"},
                               {"feature_extractor", "[null, null]"},
                               {"requires_safety_checker", false}});
  }
  files.describe("model_index.json", json_object(index));
}

std::string depths_json(const Shape& depths) {
  return std::ranges::count(depths, depths[0]) == std::ssize(depths) ? concat(depths[0]) : json_list(depths);
}

// The original numbers all stages of a direction in one run, and the layers within each stage.
std::vector<parts::Layout::Rule> original_names(const Sizes& sizes) {
  std::vector<parts::Layout::Rule> rules{{"time_embedding.linear_1", "time_embed.0"},
                                         {"time_embedding.linear_2", "time_embed.2"},
                                         {"add_embedding.linear_1", "label_emb.0.0"},
                                         {"add_embedding.linear_2", "label_emb.0.2"},
                                         {"conv_in", "input_blocks.0.0"},
                                         {"conv_norm_out", "out.0"},
                                         {"conv_out", "out.2"}};
  const auto add_stage = [&](const std::string& level, size_t index, const std::string& stage, int64_t first_layer) {
    for (const auto& [ours, theirs] : {std::pair("norm1", "in_layers.0"),
                                       {"conv1", "in_layers.2"},
                                       {"time_emb_proj", "emb_layers.1"},
                                       {"norm2", "out_layers.0"},
                                       {"conv2", "out_layers.3"},
                                       {"conv_shortcut", "skip_connection"}}) {
      rules.push_back({concat(level, ".resnets.", index, ".", ours), concat(stage, ".", first_layer, ".", theirs)});
    }
    rules.push_back({concat(level, ".attentions.", index), concat(stage, ".", first_layer + 1)});
  };
  int64_t down = 1;
  for (size_t i = 0; i < sizes.down.size(); ++i) {
    for (size_t j = 0; j < sizes.down[i].depths.size(); ++j)
      add_stage(concat("down_blocks.", i), j, concat("input_blocks.", down++), 0);
    rules.push_back({concat("down_blocks.", i, ".downsamplers.0.conv"), concat("input_blocks.", down++, ".0.op")});
  }
  int64_t up = 0;
  for (size_t i = 0; i < sizes.up.size(); ++i) {
    for (size_t j = 0; j < sizes.up[i].depths.size(); ++j)
      add_stage(concat("up_blocks.", i), j, concat("output_blocks.", up++), 0);
    rules.push_back(
        {concat("up_blocks.", i, ".upsamplers.0"), concat("output_blocks.", up - 1, ".", sizes.up[i].attends ? 2 : 1)});
  }
  add_stage("mid_block", 0, "middle_block", 0);
  add_stage("mid_block", 1, "middle_block", 2);
  return rules;
}

NetworkSpec denoiser_spec(const Sizes& sizes) {
  return {.folder = "unet",
          .adapter_prefix = "lora_unet",
          .single_file_prefix = "model.diffusion_model.",
          .original = parts::Layout(original_names(sizes))};
}

}  // namespace sdxl
