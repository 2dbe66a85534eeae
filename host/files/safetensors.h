#pragma once

#include <gesso/tensor.h>

#include "files/mapped_file.h"
#include "files/safetensors_header.h"

namespace gesso {

/// A safetensors file, mapped. The constructor checks the header against the file's size.
class Safetensors {
 public:
  explicit Safetensors(const fs::path& file);

  /// Read-only views of the file, which keep the mapping alive.
  const TensorMap& tensors() const { return tensors_; }
  const Metadata& metadata() const { return metadata_; }

 private:
  TensorMap tensors_;
  Metadata metadata_;
};

/// The memory of a contiguous host tensor.
std::string_view bytes_of(const Tensor& tensor);

/// Copies one of a `Safetensors`' views, and lets go of the pages that were read.
void copy_from_file(const Tensor& destination, const Tensor& view);

/// A tensor that is made only when it is written. `make` may give it on any device and in any type.
struct LazyTensor {
  Shape shape;
  at::ScalarType type = at::kFloat;
  std::function<Tensor()> make;
};

using LazyTensors = std::map<std::string, LazyTensor>;

/// With `type`, all but scalars (such as alpha) get that type.
LazyTensors lazily(const TensorMap& tensors, std::optional<at::ScalarType> type = {});

/// Whether tensors may have been computed from mapped files since those were last checked.
enum class Sources : bool { to_check, checked };

/// Writes a tensor at a time, and reads the file back before it gets its name. Returns its digest.
std::string write_safetensors(const fs::path& file, const LazyTensors& tensors, const Metadata& metadata = {},
                              Sources sources = Sources::to_check);

}  // namespace gesso
