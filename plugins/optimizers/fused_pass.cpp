#include "fused_pass.h"

#include <ATen/DeviceAccelerator.h>
#include <gesso/fast_path.h>

namespace optimizers {

using namespace gesso;

namespace {

static_assert(shard_alignment % block_size == 0);

Entry entry_for(const Parameter& parameter, int64_t first_block) {
  const auto state = [&](const char* name) {
    const auto found = parameter.state.find(name);
    return found == parameter.state.end() ? nullptr : found->second.data_ptr();
  };
  const Tensor& value = parameter.value;
  return {.value = value.data_ptr(),
          .gradient = parameter.gradient.data_ptr(),
          .means = state("mean"),
          .squares = state("square"),
          .mean_scales = static_cast<float*>(state("mean.scale")),
          .square_scales = static_cast<float*>(state("square.scale")),
          .elements = value.numel(),
          .first_block = first_block,
          .first_element = parameter.first_row * value.stride(0),
          .seed = parameter.seed,
          .rate = static_cast<float>(parameter.rate),
          .bf16 = value.scalar_type() == at::kBFloat16};
}

/// From pinned memory the upload does not hold up the host, but the driver may have no more of that.
[[maybe_unused]] Tensor uploaded(Tensor table, at::Device device) {
  try {
    table = table.pin_memory();
  } catch (const std::exception& error) {
    if (!is_out_of_memory(error)) throw;
  }
  return table.to(device, /*non_blocking=*/true);
}

void launch(const StepKernel& kernel, const std::vector<Parameter>& parameters) {
  std::vector<Entry> entries;
  int64_t blocks = 0;
  for (const Parameter& parameter : parameters) {
    if (parameter.value.numel() == 0) continue;
    entries.push_back(entry_for(parameter, blocks));
    blocks += (parameter.value.numel() + block_size - 1) / block_size;
  }
  if (blocks == 0) return;
  const at::Device device = parameters[0].value.device();
  if (device.is_cpu()) return launch_cpu(kernel, {entries.data(), std::ssize(entries), blocks});
#ifdef GESSO_CUDA_KERNELS
  const auto bytes = static_cast<int64_t>(entries.size() * sizeof(Entry));
  const Tensor table = uploaded(at::from_blob(entries.data(), {bytes}, at::kByte), device);
  launch_cuda(kernel, {static_cast<const Entry*>(table.const_data_ptr()), std::ssize(entries), blocks}, device.index(),
              at::accelerator::getCurrentStream(device.index()).native_handle());
#else
  fail("this Gesso was built without nvcc");
#endif
}

void launch_on_host_copy(const StepKernel& kernel, const Parameter& parameter) {
  Parameter copy = parameter;
  copy.value = parameter.value.cpu();
  copy.gradient = parameter.gradient.cpu();
  for (auto& [name, tensor] : copy.state) tensor = tensor.cpu();
  launch(kernel, {copy});
  parameter.value.copy_(copy.value);
  for (const auto& [name, tensor] : copy.state) parameter.state.at(name).copy_(tensor);
}

/// Compares two steps of the most involved kernel with the CPU's, which runs the same arithmetic.
bool works_on(at::Device device) {
  const auto steps = [](at::Device on) {
    const Tensor ramp = at::linspace(-1, 2, 300).to(on);
    const auto zeros = [&](int64_t size, at::ScalarType type) { return at::zeros({size}, at::device(on).dtype(type)); };
    const Parameter trial{.value = ramp.clone(),
                          .gradient = ramp,
                          .state = {{"mean", zeros(300, at::kChar)},
                                    {"mean.scale", zeros(2, at::kFloat)},
                                    {"square", zeros(300, at::kByte)},
                                    {"square.scale", zeros(2, at::kFloat)}},
                          .rate = 1};
    for (int i = 0; i < 2; ++i) launch(EightBit<AdamW>{{0.5, 0.5, 1, 1, 0.1, 0}}, {trial});
    return trial.value.cpu();
  };
  try {
    if (!at::allclose(steps(device), steps(at::kCPU), 0, 0.02)) fail("its result differs from the CPU's");
    return true;
  } catch (const std::exception& error) {
    if (is_out_of_memory(error) || ends_the_device(error)) throw;
    fast_path::failed(
        "fused kernel for the optimizer",
        concat("The optimizer steps on the CPU, because its kernel does not run on ", device, ": ", first_line(error)));
    return false;
  }
}

}  // namespace

void run_pass(const StepKernel& kernel, const std::vector<Parameter>& parameters) {
  if (parameters.empty() || parameters[0].value.is_meta()) return;
  const auto trusted = [](at::Device gpu) {
    static const bool works = works_on(gpu);
    return works;
  };
  if (parameters[0].value.is_cpu() || trusted(parameters[0].value.device())) {
    fast_path::taken("fused kernel", "the optimizer");
    return launch(kernel, parameters);
  }
  for (const Parameter& parameter : parameters) launch_on_host_copy(kernel, parameter);
}

void change_in_fp32(const Parameter& parameter, const std::function<void(const Tensor&)>& change) {
  const Tensor exact = parameter.value.to(at::kFloat);
  change(exact);
  if (exact.is_same(parameter.value)) return;
  run_pass(Plain<Assign>(),
           {{.value = parameter.value, .gradient = exact, .seed = parameter.seed, .first_row = parameter.first_row}});
}

}  // namespace optimizers
