#pragma once

// As much of LibTorch as the SDK's headers name, for test_abi.py: the real headers take a minute with debug
// information. LibTorch's own ABI is not at stake, because the host refuses a plugin for another version of it.

#include <cstdint>
#include <initializer_list>
#include <string>

namespace c10 {

enum class ScalarType : int8_t { single };

struct Device {
  int8_t type, index;
};

}  // namespace c10

namespace at {

using c10::Device;
using c10::ScalarType;

constexpr Device kCPU{};
constexpr ScalarType kFloat{};

class Tensor {
 public:
  bool defined() const;
  int64_t size(int64_t) const;
  Tensor unflatten(int64_t, std::initializer_list<int64_t>) const;

 private:
  void* impl_ = nullptr;
};

Tensor operator+(const Tensor&, const Tensor&);
Tensor operator-(const Tensor&, const Tensor&);
Tensor operator*(double, const Tensor&);

}  // namespace at
