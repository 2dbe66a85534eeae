#include <gesso/parts/miniature.h>
#include <nlohmann/json.hpp>

#include "tokenizer_folder.h"

namespace gesso::parts {
namespace {

using nlohmann::json;

constexpr int vocabulary_size = 64;

/// The special tokens, and then each small letter with each of the endings.
std::vector<std::string> letters_after(std::vector<std::string> tokens, const std::vector<std::string>& endings) {
  for (const std::string& ending : endings) {
    for (char letter = 'a'; letter <= 'z'; ++letter) tokens.push_back(letter + ending);
  }
  return tokens;
}

json unmerged_bpe(const std::vector<std::string>& tokens) {
  json ids;
  for (size_t id = 0; id < tokens.size(); ++id) ids[tokens[id]] = id;
  return {{"vocab", ids}, {"merges", json::array()}};
}

Miniature& add_encoder(Miniature& miniature, const std::string& folder, json config, json tokenizer) {
  config["vocab_size"] = vocabulary_size;
  tokenizer["normalizer"] = nullptr;
  return miniature.add(folder + "/config.json", config.dump())
      .add(tokenizer_folder(folder) + "/tokenizer.json", tokenizer.dump());
}

}  // namespace

Miniature::Miniature(const std::string& pipeline_class) {
  add("model_index.json", json{{"_class_name", pipeline_class}}.dump());
}

Miniature& Miniature::add(const std::string& name, const std::string& contents) {
  files_[name] = contents;
  return *this;
}

Miniature& Miniature::add_vae(int64_t latent_channels) {
  const json config{{"block_out_channels", {8, 8, 16}}, {"norm_num_groups", 4}, {"latent_channels", latent_channels}};
  return add("vae/config.json", config.dump());
}

Miniature& Miniature::add_qwen_image_vae() {
  return add("vae/config.json", R"({"base_dim": 4, "num_res_blocks": 1, "z_dim": 4, "latents_mean": [0, 1, 0, -1],
    "latents_std": [1, 2, 1, 3]})");
}

Miniature& Miniature::add_clip(const std::string& folder, int64_t width) {
  const json config{{"hidden_size", width},     {"projection_dim", width}, {"intermediate_size", 24},
                    {"num_attention_heads", 1}, {"num_hidden_layers", 2},  {"eos_token_id", 1}};
  return add_encoder(*this, folder, config,
                     {{"model", unmerged_bpe(letters_after({"<|startoftext|>", "<|endoftext|>"}, {"", "</w>"}))}});
}

Miniature& Miniature::add_t5(const std::string& folder, int64_t width) {
  const json config{{"d_model", width}, {"d_ff", 24},      {"d_kv", 8},
                    {"num_heads", 2},   {"num_layers", 2}, {"feed_forward_proj", "gated-gelu"}};
  json pieces;
  for (const std::string& piece : letters_after({"<pad>", "</s>", "<unk>", "\u2581"}, {""}))
    pieces.push_back({piece, -1.0});
  return add_encoder(*this, folder, config, {{"model", {{"vocab", pieces}}}});
}

Miniature& Miniature::add_language_model(const std::string& folder, int64_t width, int64_t layers) {
  const json config{{"hidden_size", width}, {"intermediate_size", 24},     {"num_attention_heads", 2},
                    {"head_dim", 8},        {"num_hidden_layers", layers}, {"rope_theta", 1e4}};
  return add_encoder(*this, folder, config,
                     {{"model", unmerged_bpe(letters_after({"<pad>"}, {""}))},
                      {"pre_tokenizer", json::parse(R"({"pretokenizers": [{"pattern": {"Regex": "[a-z]+"}}]})")}});
}

}  // namespace gesso::parts
