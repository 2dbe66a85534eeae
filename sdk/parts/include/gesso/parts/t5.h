#pragma once

#include <gesso/family.h>

namespace gesso::parts {

/// The encoder of T5 1.1, with no padding mask. Its blocks have the class T5Block.
class T5 {
 public:
  /// Adds a network for the weights in `folder`. A decoder in those files is passed over.
  T5(const ModelFiles& files, const std::string& folder, const std::string& adapter_prefix, Networks& networks);

  /// [B, T] to [B, T, D].
  Tensor operator()(const Tensor& ids) const;

 private:
  struct Layers;
  std::shared_ptr<const Layers> layers_;
};

}  // namespace gesso::parts
