#pragma once

#include <ATen/ceil_div.h>
#include <gesso/tensor.h>

namespace gesso {

/// Zeroed fp32 tensors that lie in one buffer, so that one call works on them all. What is between them stays zero.
struct FlatTensors {
  /// The buffer is made of whole rows, for sums in two stages.
  static constexpr int64_t row_length = 4096;

  FlatTensors(const std::vector<Shape>& shapes, at::Device device) {
    constexpr int64_t alignment = 32;
    Shape starts{0};
    for (const Shape& shape : shapes)
      starts.push_back(at::round_up(starts.back() + c10::multiply_integers(shape), alignment));
    whole = at::zeros({at::round_up(starts.back(), row_length)}, at::device(device));
    for (size_t i = 0; i < shapes.size(); ++i)
      parts.push_back(whole.narrow(0, starts[i], c10::multiply_integers(shapes[i])).view(shapes[i]).variable_data());
  }

  Tensor whole;
  Tensors parts;
};

}  // namespace gesso
