#pragma once

#include <c10/core/Event.h>
#include <gesso/tensor.h>

#include <functional>
#include <optional>

namespace gesso {

/// Copies between the host and some tensors of the device, which run beside its later work if there is a side stream.
class SideCopy {
 public:
  /// `copy` starts after the device's work so far. The tensors are held until it has been joined.
  SideCopy(std::optional<c10::Stream> stream, Tensors on_device, const std::function<void()>& copy);
  /// A micro-batch that fails would otherwise free memory that the copies still use.
  ~SideCopy();
  SideCopy(const SideCopy&) = delete;
  SideCopy& operator=(const SideCopy&) = delete;

  /// The device's later work comes after the copies. Returns the tensors, once.
  Tensors join();

 private:
  std::optional<c10::Stream> stream_;
  Tensors on_device_;
  c10::Event copied_{at::kCUDA};
};

}  // namespace gesso
