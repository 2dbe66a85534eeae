#pragma once

#include <gesso/ops.h>

/// For compile strategies. Since SDK 1.1.
namespace gesso {

/// A frozen layer's LoRAs in training, in the compute type, as one pair of matrices that the host keeps up to date.
/// Each LoRA has its rank, rounded up to `rank_step`, of their ranks. All else is zero.
struct LoraCopies {
  static constexpr int64_t rank_step = 8;

  /// They serve only an op with these very LoRAs. Each matrix of theirs has a lasting `grad()`, to which a kernel may
  /// add in place of returning a gradient.
  std::vector<ops::Lora> of;
  Tensor downs;  ///< [ranks, in]
  Tensor ups;    ///< [out, ranks], times the scales

  /// Where memory is ample: [out + border, in + border], with `ups` beside the layer's matrix and `downs` below it, so
  /// that a product with the layer can include either. Those three are then views of it.
  Tensor bordered;
  Tensor bordered_bias;  ///< [out + border], if the layer has a bias
};

/// A strategy's extension, for which the host keeps `LoraCopies`.
class GESSO_API ReadsLoraCopies {
 public:
  static constexpr std::string_view name = "gesso.lora-copies/1";

  struct Copy {
    Tensor to;    ///< a matrix in the compute type, with contiguous rows
    Tensor from;  ///< contiguous, in fp32
    double factor = 1;
  };

  virtual ~ReadsLoraCopies() = default;

  /// The result makes all these copies at each call. The tensors stay where they are, and may be meta tensors.
  virtual std::function<void()> copier(const std::vector<Copy>& copies) const = 0;
};

}  // namespace gesso
