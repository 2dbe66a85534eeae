#pragma once

#include <ATen/core/function_schema.h>
#include <gesso/tensor.h>

namespace mock {

/// An op's arguments, with its tensors in the host's view.
struct Call {
  const c10::FunctionSchema& schema;
  std::vector<c10::IValue> arguments;

  /// None if the op has no such argument.
  c10::IValue operator[](const char* name) const;
  /// In fp32, or undefined.
  gesso::Tensor wide(const char* name) const;
};

/// The first results of an op that has no CPU kernel, from ops that have one.
using Definition = gesso::Tensors (*)(const Call& call);

/// Null for any other op.
Definition definition_of(const std::string& name);

/// What cuDNN is taken to ask for in this call. No GPU has confirmed these sizes.
int64_t workspace_bytes(const std::string& name, const Call& call);

}  // namespace mock
