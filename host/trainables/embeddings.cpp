#include "trainables/embeddings.h"

#include <ATen/CPUGeneratorImpl.h>

#include <numeric>

#include "memory/transfer.h"
#include "util/random.h"

namespace gesso {
namespace {

std::vector<const TextEncoder*> taught_encoders(const OpenedModel& opened) {
  std::vector<const TextEncoder*> all = opened.model().text_encoders();
  std::erase_if(all, std::not_fn(&TextEncoder::trainable));
  if (all.empty() || !std::ranges::all_of(all, [](const TextEncoder* one) { return new_tokens_of(*one) != nullptr; })) {
    fail("The config has [[embeddings]], but ", opened.info().name,
         " has no text encoder that can be taught a word. Remove them, and use data.trigger.");
  }
  return all;
}

Shape starting_ids(const NewWord& word, const NewTokens& encoder) {
  Shape ids = encoder.tokenizer.bare_ids(word.init);
  if (std::ranges::any_of(ids, [&](int64_t id) { return id >= EmbeddingTable::of(encoder.table).shape[0]; }))
    fail(word.key, ".init has a new token in it. Use words that the model knows.");
  return ids;
}

}  // namespace

void teach_words(const Config& config, const OpenedModel& opened) {
  if (config.words.empty()) return;
  const std::vector<const TextEncoder*> encoders = taught_encoders(opened);
  const NewTokens& first = *new_tokens_of(*encoders[0]);
  for (int64_t taken = 0; const NewWord& word : config.words) {
    if (first.tokenizer.bare_ids(word.token).size() == 1) {
      fail(word.key, ".token is ", word.token, ", which ", opened.info().name,
           " already has as a word. Use another, such as <", word.token, ">.");
    }
    Shape ids(word.vectors.value_or(std::max<int64_t>(1, std::ssize(starting_ids(word, first)))));
    for (const TextEncoder* encoder : encoders) {
      const NewTokens& own = *new_tokens_of(*encoder);
      std::iota(ids.begin(), ids.end(), EmbeddingTable::of(own.table).shape[0] + taken);
      own.tokenizer.add_word(word.token, ids);
    }
    taken += std::ssize(ids);
  }
}

TrainedWords::TrainedWords(const Config& config, const OpenedModel& opened, at::Device device) {
  if (config.words.empty()) return;
  const at::NoGradGuard no_grad;
  for (const TextEncoder* encoder : taught_encoders(opened)) {
    const NewTokens& own = *new_tokens_of(*encoder);
    WeightState& table = EmbeddingTable::of(own.table);
    for (size_t i = 0; i < config.words.size(); ++i) {
      const Shape shape{std::ssize(own.tokenizer.bare_ids(config.words[i].token)), table.shape[1]};
      const Shape start = starting_ids(config.words[i], own);
      Rows made{.rows = at::empty(shape, at::device(device))};
      if (!device.is_meta() && start.empty()) {
        const uint64_t seed = Random(config.train.seed, Purpose::tokens, std::ssize(all_)).next();
        made.deviation = table.value.std().to(at::kFloat);
        made.rows = to_device(at::randn(shape, at::detail::createCPUGenerator(seed)), device) * made.deviation;
      }
      for (int64_t row = 0; row < shape[0] && !start.empty(); ++row)
        made.rows[row].copy_(table.value[start[row % start.size()]]);
      table.new_rows.push_back(made.rows);
      all_[{&opened.network(*encoder), i}] = made;
    }
  }
}

void TrainedWords::renormalise(size_t word) const {
  const at::NoGradGuard no_grad;
  for (const auto& [place, own] : all_) {
    if (place.second == word && own.deviation.defined())
      own.rows.mul_((own.deviation / own.rows.std().clamp_min(1e-20)).pow(0.1));
  }
}

}  // namespace gesso
