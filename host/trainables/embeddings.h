#pragma once

#include "config/config.h"
#include "model/opened_model.h"

/// Textual inversion: new words in the tokenizers, and their rows in the text encoders' tables.
namespace gesso {

/// Null if it cannot be taught words.
inline const NewTokens* new_tokens_of(const TextEncoder& encoder) {
  return static_cast<const NewTokens*>(encoder.extension(NewTokens::name));
}

/// Adds the config's words to the tokenizers of the encoders that can be trained.
void teach_words(const Config& config, const OpenedModel& opened);

/// The rows of those words while they are trained. `detach_adapters` takes them off again.
class TrainedWords {
 public:
  TrainedWords() = default;
  /// The encoders are loaded.
  TrainedWords(const Config& config, const OpenedModel& opened, at::Device device);

  Tensor rows(const Network& encoder, size_t word) const { return all_.at({&encoder, word}).rows; }

  /// After a step: rows that began as noise are drawn towards the table's deviation, as in pivotal tuning.
  void renormalise(size_t word) const;

 private:
  struct Rows {
    Tensor rows;
    Tensor deviation;  ///< undefined if they began as other tokens' rows
  };

  std::map<std::pair<const Network*, size_t>, Rows> all_;
};

}  // namespace gesso
