#pragma once

#include <gesso/tensor.h>

#include "files/mapped_file.h"

namespace gesso {

using Metadata = std::map<std::string, std::string>;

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

/// Writes a tensor at a time, from any device. With `type`, all but scalars (such as alpha) are converted to it.
void write_safetensors(const fs::path& file, const TensorMap& tensors, const Metadata& metadata = {},
                       std::optional<at::ScalarType> type = {});

}  // namespace gesso
