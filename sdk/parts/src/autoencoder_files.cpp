#include "autoencoder_files.h"

#include <gesso/parts/layout.h>
#include <gesso/parts/single_file.h>

#include "part_tensors.h"

namespace gesso::parts {
namespace {

constexpr const char* decoder_key = "decoder_block_out_channels";

struct Widths {
  explicit Widths(const StoredTensors& stored) {
    const bool original = stored.has_under("encoder.down.");
    const std::string down = original ? "encoder.down." : "encoder.down_blocks.";
    const std::string up = original ? "decoder.up." : "decoder.up_blocks.";
    const std::string resnets = original ? ".block." : ".resnets.";
    const int64_t levels = stored.count(down);
    for (int64_t i = 0; i < levels; ++i) {
      encoder.push_back(stored.size(concat(down, i, resnets, "0.conv1.weight")));
      decoder.push_back(stored.size(concat(up, original ? i : levels - 1 - i, resnets, "0.conv1.weight")));
    }
    depth = stored.count(concat(down, 0, resnets));
  }

  Shape encoder, decoder;
  int64_t depth;
};

std::string infer_config(const StoredTensors& stored, const VaePart& part) {
  const int64_t latent = stored.size("decoder.conv_in.weight", 1);
  const auto [widths, decoder_widths, depth] = Widths(stored);
  std::vector<std::pair<std::string, Value>> fields{
      {"_class_name", part.folds ? "AutoencoderKLFlux2" : "AutoencoderKL"},
      {"block_out_channels", json_list(widths)},
      {"down_block_types", json_list(std::vector<std::string>(widths.size(), "DownEncoderBlock2D"))},
      {"up_block_types", json_list(std::vector<std::string>(widths.size(), "UpDecoderBlock2D"))},
      {"layers_per_block", depth},
      {"latent_channels", latent},
      {"sample_size", 1024},
      {"use_quant_conv", stored.has("quant_conv.weight") || stored.has("encoder.quant_conv.weight")},
      {"use_post_quant_conv", stored.has("post_quant_conv.weight") || stored.has("decoder.post_quant_conv.weight")}};
  if (decoder_widths != widths) fields.emplace_back(decoder_key, json_list(decoder_widths));
  if (!part.folds) fields.emplace_back("scaling_factor", part.scaling);
  if (part.shift != 0) fields.emplace_back("shift_factor", part.shift);
  return json_object(fields);
}

Layout original_layout(int64_t levels) {
  std::vector<Layout::Rule> rules;
  for (const std::string half : {"encoder.", "decoder."}) {
    const bool encodes = half == "encoder.";
    const std::string way = encodes ? "down" : "up";
    for (int64_t level = 0; level < levels; ++level) {
      const std::string ours = concat(half, way, "_blocks.", level, ".");
      const std::string theirs = concat(half, way, ".", encodes ? level : levels - 1 - level, ".");
      rules.push_back({ours + "resnets.#.conv_shortcut", theirs + "block.#.nin_shortcut"});
      rules.push_back({ours + "resnets.#", theirs + "block.#"});
      rules.push_back({concat(ours, way, "samplers.0"), concat(theirs, way, "sample")});
    }
    rules.push_back({half + "conv_norm_out", half + "norm_out"});
    rules.push_back({half + "mid_block.resnets.0", half + "mid.block_1"});
    rules.push_back({half + "mid_block.resnets.1", half + "mid.block_2"});
    rules.push_back({half + "mid_block.attentions.0.group_norm", half + "mid.attn_1.norm"});
    for (const auto& [ours, theirs] :
         {std::pair("to_q", "q"), {"to_k", "k"}, {"to_v", "v"}, {"to_out.0", "proj_out"}}) {
      rules.push_back({concat(half, "mid_block.attentions.0.", ours), concat(half, "mid.attn_1.", theirs),
                       Original::Form::convolution});
    }
  }
  return Layout(std::move(rules));
}

/// Undoes the older spellings, and drops what is left from the VAE's own training.
std::optional<std::string> usual_name(std::string name) {
  if (name.starts_with("loss.") || name.starts_with("model_ema.") || name == "bn.num_batches_tracked")
    return std::nullopt;
  for (const auto& [old, usual] : {std::pair<std::string_view, std::string_view>("encoder.quant_conv.", "quant_conv."),
                                   {"decoder.post_quant_conv.", "post_quant_conv."},
                                   {".query.", ".to_q."},
                                   {".key.", ".to_k."},
                                   {".value.", ".to_v."},
                                   {".proj_attn.", ".to_out.0."}}) {
    if (const size_t at = name.find(old); at != std::string::npos) name.replace(at, old.size(), usual);
  }
  return name;
}

}  // namespace

ConfigFile locate_vae(const VaePart& part, ModelFiles& files, const Options& options) {
  const PartSource source{.folder = "vae", .option = "vae", .prefixes = {"first_stage_model.", "vae."}};
  ConfigFile config =
      locate_part(source, files, options, [&](const StoredTensors& stored) { return infer_config(stored, part); });
  // A bare file takes the config of the VAE that it replaces, but its decoder may be smaller or larger.
  const std::optional<StoredTensors> stored = part_tensors(source, files, options);
  const Shape widths = stored ? Widths(*stored).decoder : Shape();
  if (widths.empty() || widths == config.sizes(decoder_key, config.sizes("block_out_channels"))) return config;
  files.describe("vae/config.json", config.dump(json_object({{decoder_key, json_list(widths)}})));
  return files.config("vae/config.json");
}

NetworkSpec vae_half(Role role, const VaePart& part, int64_t levels) {
  const auto known_name = [role](const std::string& stored) {
    auto name = usual_name(stored);
    if (!name || name->starts_with("bn.")) return name;
    const bool decodes = name->starts_with("decoder.") || name->starts_with("post_quant_conv.");
    return decodes == (role == Role::picture_decoder) ? name : std::nullopt;
  };
  return {.role = role,
          .folder = "vae",
          .single_file_prefix = part.single_file_prefix,
          .known_name = known_name,
          .original = original_layout(levels)};
}

}  // namespace gesso::parts
