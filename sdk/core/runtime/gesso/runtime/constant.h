#pragma once

#include <gesso/error.h>
#include <gesso/runtime/on_host.h>
#include <gesso/tensor.h>

#include <functional>
#include <map>
#include <mutex>

namespace gesso {

/// A small tensor that is sent to each device once, since a copy from the host cannot be part of a CUDA graph.
class Constant {
 public:
  Constant(Shape shape, std::function<Tensor()> make) : shape_(std::move(shape)), make_(std::move(make)) {}

  Tensor on(at::TensorOptions options) {
    if (options.device().is_meta()) return at::empty(shape_, options);
    const std::scoped_lock lock(mutex_);
    Tensor& copy = copies_[concat(options.device(), options.dtype(), OnHost::active())];
    if (!copy.defined()) copy = at::empty(shape_, options).copy_(made_on_host());
    return copy;
  }

 private:
  Tensor made_on_host() const {
    const OnHost host;
    return make_();
  }

  Shape shape_;
  std::function<Tensor()> make_;
  std::map<std::string, Tensor> copies_;
  std::mutex mutex_;
};

}  // namespace gesso
