#pragma once

#include <gesso/family.h>

namespace gesso::parts {

/// CLIP's text model. Its blocks have the class CLIPEncoderLayer.
class Clip {
 public:
  struct Output {
    Tensor penultimate;  ///< [B, T, D]: the input of the last layer
    Tensor pooled;       ///< [B, D]: the end token's row after the final norm
  };

  /// Adds a network for the weights in `folder`.
  Clip(const ModelFiles& files, const std::string& folder, const std::string& adapter_prefix, Networks& networks);

  /// The number of positions.
  int64_t length() const;
  Output operator()(const Tensor& ids) const;

 private:
  struct Layers;
  std::shared_ptr<const Layers> layers_;
};

}  // namespace gesso::parts
