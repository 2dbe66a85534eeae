#include "model/gguf_file.h"

#include <gesso/error.h>

#include "model/gguf_blocks.h"

namespace gesso {
namespace {

using Renamings = std::map<std::string, std::string>;

/// How llama.cpp names one kind of text model. A layer without a new name is one that no encoder has.
struct Renaming {
  std::string blocks, new_blocks;
  Renamings in_blocks, others;

  std::string operator()(const std::string& name) const {
    const size_t dot = std::min(name.rfind('.'), name.size());
    const std::string layer = name.substr(0, dot);
    if (others.contains(layer)) return others.at(layer).empty() ? "" : others.at(layer) + name.substr(dot);
    if (layer.starts_with("dec.")) return "";
    const size_t inner = layer.rfind('.') + 1;
    if (!layer.starts_with(blocks) || !in_blocks.contains(layer.substr(inner))) return name;
    return concat(new_blocks, layer.substr(blocks.size(), inner - blocks.size()), in_blocks.at(layer.substr(inner)),
                  name.substr(dot));
  }
};

Renaming renaming_for(const GgufHeader& header) {
  if (header.entries.contains("enc.output_norm.weight")) {
    return {.blocks = "enc.blk.",
            .new_blocks = "encoder.block.",
            .in_blocks = {{"attn_q", "layer.0.SelfAttention.q"},
                          {"attn_k", "layer.0.SelfAttention.k"},
                          {"attn_v", "layer.0.SelfAttention.v"},
                          {"attn_o", "layer.0.SelfAttention.o"},
                          {"attn_rel_b", "layer.0.SelfAttention.relative_attention_bias"},
                          {"attn_norm", "layer.0.layer_norm"},
                          {"ffn_gate", "layer.1.DenseReluDense.wi_0"},
                          {"ffn_up", "layer.1.DenseReluDense.wi_1"},
                          {"ffn_down", "layer.1.DenseReluDense.wo"},
                          {"ffn_norm", "layer.1.layer_norm"}},
            .others = {{"token_embd", "shared"}, {"enc.output_norm", "encoder.final_layer_norm"}, {"output", ""}}};
  }
  return {.blocks = "blk.",
          .new_blocks = "model.layers.",
          .in_blocks = {{"attn_q", "self_attn.q_proj"},
                        {"attn_k", "self_attn.k_proj"},
                        {"attn_v", "self_attn.v_proj"},
                        {"attn_output", "self_attn.o_proj"},
                        {"attn_q_norm", "self_attn.q_norm"},
                        {"attn_k_norm", "self_attn.k_norm"},
                        {"attn_norm", "input_layernorm"},
                        {"ffn_gate", "mlp.gate_proj"},
                        {"ffn_up", "mlp.up_proj"},
                        {"ffn_down", "mlp.down_proj"},
                        {"ffn_norm", "post_attention_layernorm"}},
          .others = {{"token_embd", "model.embed_tokens"}, {"output_norm", "model.norm"}, {"output", "lm_head"}}};
}

/// For some architectures llama.cpp interleaves the two halves of each head's rows in q and k. No shape shows it.
FileTensor with_halves_apart(const FileTensor& tensor, const std::string& name, const GgufHeader& header,
                             const std::string& file) {
  const auto stated = header.texts.find("general.architecture");
  const bool is_query = name.find(".attn_q.") != std::string::npos;
  if (stated == header.texts.end() || (stated->second != "llama" && stated->second != "mistral3") ||
      (!is_query && name.find(".attn_k.") == std::string::npos))
    return tensor;
  const std::string key = concat(stated->second, ".attention.head_count", is_query ? "" : "_kv");
  const int64_t heads = header.integers.contains(key) ? header.integers.at(key) : 0;
  if (heads <= 0 || tensor.shape.empty() || tensor.shape[0] % heads != 0 || tensor.shape[0] / heads % 2 != 0)
    fail(file, " is damaged: its ", key, " is missing or does not suit ", name, ". Download it again.");
  return tensor.with_rows(
      [heads](const Tensor& rows) { return rows.unflatten(0, {heads, -1, 2}).transpose(1, 2).flatten(0, 2); });
}

class Opener {
 public:
  explicit Opener(MappedFile mapped) : mapped_(std::move(mapped)) {}

  FileTensor open(const GgufHeader::Entry& entry) {
    static const std::map<std::string_view, at::ScalarType> plain{{"F32", at::kFloat},     {"F16", at::kHalf},
                                                                  {"BF16", at::kBFloat16}, {"I8", at::kChar},
                                                                  {"I32", at::kInt},       {"I64", at::kLong}};
    const GgufType& stored = entry.type;
    const auto view = [&](const Shape& shape, at::ScalarType type) {
      return at::from_blob(const_cast<char*>(entry.bytes.data()), shape, [mapped = mapped_](void*) {}, type);
    };
    if (plain.contains(stored.name)) return FileTensor::plain(view(entry.shape, plain.at(stored.name)));
    if (entry.bytes.empty()) return FileTensor::plain(view(entry.shape, at::kFloat));

    // A matrix that was reshaped for the blocks may have some that span two rows.
    const bool by_rows = entry.shape.size() == 2 && entry.shape[1] % stored.block_values == 0;
    const int64_t rows = by_rows ? entry.shape[0] : 1;
    const Tensor bytes = view({rows, std::ssize(entry.bytes) / rows}, at::kByte);
    auto& packing = packings_[{stored.name, bytes.size(1)}];
    if (!packing) {
      packing = std::make_shared<const Packing>(Packing{
          .name = std::string(stored.name),
          .row_bytes = bytes.size(1),
          .widen = [stored](const Stored& some, auto type) { return widen_blocks(some.values, stored, type); }});
    }
    return FileTensor::packed(entry.shape, packing, [bytes] { return Stored{bytes}; }, bytes);
  }

 private:
  MappedFile mapped_;
  std::map<std::pair<std::string_view, int64_t>, std::shared_ptr<const Packing>> packings_;
};

}  // namespace

FileTensors open_gguf(const MappedFile& mapped, const std::string& name, std::map<std::string, std::string>& metadata) {
  const GgufHeader header = parse_gguf(mapped.bytes(), name);
  metadata.insert(header.texts.begin(), header.texts.end());
  const bool by_llama_cpp = header.entries.contains("token_embd.weight");
  const Renaming renamed = renaming_for(header);
  Opener opener(mapped);
  FileTensors tensors;
  for (const auto& [stored, entry] : header.entries) {
    if (!by_llama_cpp) {
      tensors[stored] = opener.open(entry);
    } else if (const std::string usual = renamed(stored); !usual.empty()) {
      tensors[usual] = with_halves_apart(opener.open(entry), stored, header, name);
    }
  }
  return tensors;
}

}  // namespace gesso
