#include "layout.h"

#include <map>

namespace flux {

std::string original_path(const std::string& path) {
  // A fused matrix goes by its first part. # is the block's number.
  static const std::map<std::string, std::string> paths{
      {"x_embedder", "img_in"},
      {"context_embedder", "txt_in"},
      {"time_text_embed.timestep_embedder.linear_1", "time_in.in_layer"},
      {"time_text_embed.timestep_embedder.linear_2", "time_in.out_layer"},
      {"time_text_embed.guidance_embedder.linear_1", "guidance_in.in_layer"},
      {"time_text_embed.guidance_embedder.linear_2", "guidance_in.out_layer"},
      {"time_text_embed.text_embedder.linear_1", "vector_in.in_layer"},
      {"time_text_embed.text_embedder.linear_2", "vector_in.out_layer"},
      {"transformer_blocks.#.norm1.linear", "double_blocks.#.img_mod.lin"},
      {"transformer_blocks.#.attn.to_q", "double_blocks.#.img_attn.qkv"},
      {"transformer_blocks.#.attn.to_out.0", "double_blocks.#.img_attn.proj"},
      {"transformer_blocks.#.ff.net.0.proj", "double_blocks.#.img_mlp.0"},
      {"transformer_blocks.#.ff.net.2", "double_blocks.#.img_mlp.2"},
      {"transformer_blocks.#.norm1_context.linear", "double_blocks.#.txt_mod.lin"},
      {"transformer_blocks.#.attn.add_q_proj", "double_blocks.#.txt_attn.qkv"},
      {"transformer_blocks.#.attn.to_add_out", "double_blocks.#.txt_attn.proj"},
      {"transformer_blocks.#.ff_context.net.0.proj", "double_blocks.#.txt_mlp.0"},
      {"transformer_blocks.#.ff_context.net.2", "double_blocks.#.txt_mlp.2"},
      {"single_transformer_blocks.#.norm.linear", "single_blocks.#.modulation.lin"},
      {"single_transformer_blocks.#.attn.to_q", "single_blocks.#.linear1"},
      {"single_transformer_blocks.#.proj_out", "single_blocks.#.linear2"},
      {"proj_out", "final_layer.linear"},
  };

  std::string pattern = path;
  std::string number;
  if (const size_t blocks = path.find("blocks."); blocks != std::string::npos) {
    const size_t start = path.find('.', blocks) + 1;
    number = path.substr(start, path.find('.', start) - start);
    pattern.replace(start, number.size(), "#");
  }
  const auto entry = paths.find(pattern);
  if (entry == paths.end()) return "";
  std::string original = entry->second;
  return number.empty() ? original : original.replace(original.find('#'), 1, number);
}

}  // namespace flux
