#pragma once

#include <gesso/adapter.h>

#include "adapter_tools/tools.h"
#include "files/atomic_write.h"
#include "files/safetensors_header.h"

namespace gesso {

/// Collects an adapter's tensors on disk, a layer at a time, and lowers their ranks on the way if that is wanted.
class AdapterWriter {
 public:
  struct FactorKeys {
    std::string stem, down, up;
    std::string alpha;  ///< empty if the scale goes into the up matrix
  };

  /// `inputs_type` is written too, unless that would round a result which is otherwise exact.
  AdapterWriter(AdapterOutput output, at::ScalarType inputs_type);

  void add(const std::string& key, const Tensor& values);
  /// `site` gives the matrices their shapes.
  void add(const FactorKeys& keys, const AdapterSite& site, ops::Lora update);

  /// The commonest among the linear layers, or the convolutions, that were added as factors.
  std::optional<RankAndScale> usual_rank(bool of_convolutions) const;

  /// Gives the file its name, and says what was done.
  std::string finish(const Metadata& metadata) const;

 private:
  struct Spooled {
    Shape shape;
    size_t offset = 0;
  };

  ops::Lora truncated(const std::string& stem, const ops::Lora& update);
  std::string describe_loss() const;

  AdapterOutput output_;
  at::ScalarType inputs_type_;
  Draft draft_;
  Descriptor spool_;
  size_t size_ = 0;
  std::map<std::string, Spooled> tensors_;
  bool fits_inputs_type_ = true;
  std::array<std::map<std::pair<int64_t, double>, int64_t>, 2> ranks_;  ///< counts, by rank and scale
  int64_t highest_rank_ = 0;                                            ///< before any was lowered
  double squares_ = 0, squares_kept_ = 0, least_share_ = 1;
  std::string least_kept_;
};

}  // namespace gesso
