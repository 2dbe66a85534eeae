#include "trainables/embedding_files.h"

#include <numeric>

#include "trainables/embeddings.h"
#include "util/text.h"

namespace gesso {
namespace {

const std::string token_field = "modelspec.trigger_phrase";

void add_rows(const NewTokens& encoder, const std::string& word, const Tensor& rows) {
  WeightState& table = EmbeddingTable::of(encoder.table);
  int64_t first = table.shape[0];
  for (const Tensor& earlier : table.new_rows) first += earlier.size(0);
  Shape ids(rows.size(0));
  std::iota(ids.begin(), ids.end(), first);
  encoder.tokenizer.add_word(word, ids);
  table.new_rows.push_back(rows);
}

}  // namespace

void write_embedding(const fs::path& file, const OpenedModel& opened, size_t word, const std::string& token,
                     at::ScalarType type) {
  TensorMap tensors;
  for (const TextEncoder* encoder : opened.model().text_encoders()) {
    if (!encoder->trainable()) continue;
    const NewTokens& own = *new_tokens_of(*encoder);
    tensors[own.key] = EmbeddingTable::of(own.table).new_rows.at(word).detach();
  }
  write_safetensors(file, lazily(tensors, type), {{"format", "pt"}, {token_field, token}});
}

// diffusers saves one encoder's rows under the word itself, and the WebUI under "emb_params".
std::string attach_embedding(const OpenedModel& opened, const fs::path& file, at::Device device) {
  const Safetensors stored(file);
  std::vector<const NewTokens*> encoders;
  for (const TextEncoder* encoder : opened.model().text_encoders()) encoders.push_back(new_tokens_of(*encoder));
  std::erase(encoders, nullptr);
  if (encoders.empty()) fail(opened.info().name, " has no text encoder that takes an embedding. Remove --embedding.");
  if (stored.tensors().empty()) fail(file.string(), " holds no tensor. Check that it is an embedding.");

  std::string word = stored.metadata().contains(token_field) ? stored.metadata().at(token_field) : file.stem().string();
  for (const auto& [name, tensor] : stored.tensors()) {
    const Tensor rows = at::atleast_2d(tensor).to(at::kFloat, false, /*copy=*/true);
    const std::string key = name == "t5" ? "t5xxl" : name;
    const bool is_named = std::ranges::count(encoders, key, &NewTokens::key) > 0;
    const auto taker = std::ranges::find_if(encoders, [&](const NewTokens* one) {
      return (is_named ? one->key == key : stored.tensors().size() == 1) && rows.dim() == 2 && rows.size(0) > 0 &&
             rows.size(1) == EmbeddingTable::of(one->table).shape[1];
    });
    if (taker == encoders.end()) {
      fail(file.string(), " has ", name, " of the shape ", tensor.sizes(), ", which no text encoder of ",
           opened.info().name, " takes. Use an embedding that was made for this model.");
    }
    if (!rows.isfinite().all().item<bool>()) fail(file.string(), ": ", name, " holds NaN or infinity. Use another.");
    if (!is_named && name != "emb_params") word = name;
    add_rows(**taker, word, rows.to(device));
  }
  return word;
}

}  // namespace gesso
