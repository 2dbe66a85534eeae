#include "files.h"

#include <gesso/log.h>
#include <gesso/parts/flow_model.h>

#include <cstring>

namespace qwen_image {

using namespace gesso;

namespace {

/// In the order of `Edit`.
constexpr std::array pipelines{"QwenImagePipeline", "QwenImageEditPipeline", "QwenImageEditPlusPipeline"};

std::optional<Edit> edit_of_folder(const ModelFiles& files) {
  const auto* const found = std::ranges::find(pipelines, parts::pipeline_class(files));
  return found == pipelines.end() ? std::nullopt : std::optional(static_cast<Edit>(found - pipelines.begin()));
}

bool is_marked(const ModelFiles& files) {
  return parts::denoiser_has(files, zero_time_marker) ||
         (files.single_file() != nullptr && files.single_file()->has(zero_time_marker));
}

Edit edit_of(const ModelFiles& files, const std::string& stated) {
  if (stated == "none") return Edit::none;
  if (stated == "edit") return Edit::first;
  if (stated != "auto" || is_marked(files)) return Edit::plus;
  if (files.single_file() == nullptr) return edit_of_folder(files).value_or(Edit::none);
  if (const std::string name = files.single_file()->files.at(0).filename();
      strcasestr(name.c_str(), "edit") != nullptr) {
    log::warn(
        concat(name, " is taken for Qwen-Image, since its tensors cannot tell. If it is Qwen-Image-Edit, set ",
               R"(model.edit to "edit" for the first one, "plus" for 2509, or "2511"; "none" ends this warning.)"));
  }
  return Edit::none;
}

void change(ModelFiles& files, const std::string& config, const parts::JsonFields& fields) {
  files.describe(config, files.config(config).dump(parts::json_object(fields)));
}

void describe_single_file(ModelFiles& files) {
  const StoredTensors stored = parts::denoiser_tensors(*files.single_file()).without({zero_time_marker});
  parts::describe_flow_folder(files, stored,
                              {.pipeline = pipelines[0],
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

}  // namespace

Option edit_option() {
  return {.name = "edit",
          .fallback = std::string("auto"),
          .help =
              "Which Qwen-Image-Edit it is: none, edit (the first), plus (2509) or 2511. A single file tells only "
              "if it is ComfyUI's 2511",
          .words = {"auto", "none", "edit", "plus", "2511"}};
}

bool is_qwen_image(const ModelFiles& files) {
  return edit_of_folder(files) || parts::denoiser_has(files, "transformer_blocks.0.img_mod.1.weight");
}

Edit describe(ModelFiles& files, const Options& options) {
  const auto& stated = options.get<std::string>("edit");
  const Edit edit = edit_of(files, stated);
  if (files.single_file() != nullptr) describe_single_file(files);
  if (stated == "2511" || is_marked(files)) change(files, "transformer/config.json", {{"zero_cond_t", true}});
  if (edit_of_folder(files).value_or(edit) != edit)
    change(files, "model_index.json", {{"_class_name", std::string(pipelines.at(static_cast<size_t>(edit)))}});
  return edit;
}

// The single file has diffusers' names.
NetworkSpec denoiser_spec() {
  return {.folder = "transformer", .adapter_prefix = "lora_unet", .single_file_prefix = ""};
}

}  // namespace qwen_image
