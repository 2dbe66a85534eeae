#pragma once

#include <gesso/family.h>

namespace gesso::parts {

/// Qwen2.5-VL's language model, for an encoder that shows it images. It is found as `qwen_encoder` finds it, and its
/// network takes the vision tower's tensors too, which the caller must declare. Since SDK 1.1.
struct QwenVl {
  Scope tower;
  /// The tower's, if the model is not in the folder "text_encoder". Its file may have none.
  std::optional<StoredTensors> tower_tensors;
  /// From ids [B, T] to [B, T, D].
  std::function<Tensor(const Tensor& ids)> embed;
  /// From such rows to the final norm's result. `positions` [3, T] has each one's time, row and column.
  std::function<Tensor(const Tensor& rows, const Tensor& positions)> read;
};

QwenVl qwen_vl(ModelFiles& files, const Options& options, Networks& networks);

}  // namespace gesso::parts
