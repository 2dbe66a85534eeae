#include "fused_pass.h"

#include <ATen/DeviceAccelerator.h>
#include <gesso/fast_path.h>

namespace optimizers {

using namespace gesso;

namespace {

static_assert(shard_alignment % block_size == 0);

Entry entry_for(const Parameter& parameter, const StateNames& names, int64_t first_block) {
  const Tensor& value = parameter.value;
  Entry entry{.value = value.data_ptr(),
              .gradient = parameter.gradient.data_ptr(),
              .elements = value.numel(),
              .first_block = first_block,
              .first_element = parameter.first_row * value.stride(0),
              .seed = parameter.seed,
              .rate = narrow(parameter.rate),
              .bf16 = value.scalar_type() == at::kBFloat16};
  for (int i = 0; i < most_states && names[i] != nullptr; ++i) {
    if (const auto found = parameter.state.find(names[i]); found != parameter.state.end())
      entry.states[i] = found->second.data_ptr();
  }
  return entry;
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

void launch(const StepKernel& kernel, const std::vector<Parameter>& parameters, const Clipping& clipping) {
  const StateNames names = std::visit([](const auto& one) { return one.state_names; }, kernel);
  std::vector<Entry> entries;
  Pass pass{.totals = clipping.totals.defined() ? clipping.totals.const_data_ptr<float>() : nullptr,
            .factor = narrow(clipping.factor),
            .most_norm = narrow(clipping.most_norm),
            .most_value = narrow(clipping.most_value)};
  for (const Parameter& parameter : parameters) {
    if (parameter.value.numel() == 0) continue;
    entries.push_back(entry_for(parameter, names, pass.blocks));
    pass.blocks += blocks_of(parameter.value);
  }
  if (pass.blocks == 0) return;
  pass.entries = entries.data();
  pass.count = std::ssize(entries);
  const at::Device device = parameters[0].value.device();
  if (device.is_cpu()) return launch_cpu(kernel, pass);
#ifdef GESSO_CUDA_KERNELS
  const auto bytes = static_cast<int64_t>(entries.size() * sizeof(Entry));
  const Tensor table = uploaded(at::from_blob(entries.data(), {bytes}, at::kByte), device);
  pass.entries = static_cast<const Entry*>(table.const_data_ptr());
  launch_cuda(kernel, pass, device.index(), at::accelerator::getCurrentStream(device.index()).native_handle());
#else
  fail("this Gesso was built without nvcc");
#endif
}

Parameter copy_on(at::Device device, Parameter parameter) {
  const auto move = [&](Tensor& tensor) { tensor = tensor.to(device, tensor.scalar_type(), false, /*copy=*/true); };
  move(parameter.value);
  move(parameter.gradient);
  for (auto& [name, tensor] : parameter.state) move(tensor);
  return parameter;
}

void launch_on_host_copy(const StepKernel& kernel, const Parameter& parameter, const Clipping& clipping) {
  const Parameter copy = copy_on(at::kCPU, parameter);
  launch(kernel, {copy}, clipping);
  parameter.value.copy_(copy.value);
  for (const auto& [name, tensor] : copy.state) parameter.state.at(name).copy_(tensor);
}

/// Compares two steps with the CPU's, which runs the same arithmetic, from the start of that parameter's state.
bool works_on(const StepKernel& kernel, const Parameter& like) {
  const at::Device device = like.value.device();
  try {
    constexpr int64_t most_values = 718;
    const auto first_of = [&](const Tensor& x) { return x.flatten().slice(0, 0, most_values).cpu(); };
    Parameter start = like;
    for (auto& [name, tensor] : start.state) tensor = first_of(tensor);
    start.gradient = at::linspace(-1, 2, std::min(like.value.numel(), most_values));
    start.value = start.gradient / 64;
    start.rate = 1;
    start.first_row = 0;
    const auto steps = [&](at::Device on) {
      const Parameter trial = copy_on(on, start);
      for (int i = 0; i < 2; ++i) launch(kernel, {trial}, {});
      return copy_on(at::kCPU, trial);
    };
    const Parameter actual = steps(device);
    const Parameter expected = steps(at::kCPU);
    const auto compare = [](const Tensor& ours, const Tensor& theirs, const Tensor& before) {
      const auto length = [](const Tensor& x) { return x.norm().item<double>(); };
      const Tensor exact = theirs.to(at::kDouble);
      if (!(length(ours - exact) <= 0.02 * length(exact - before) + 1e-6 * length(exact)))
        fail("its result differs from the CPU's");
    };
    compare(actual.value, expected.value, start.value);
    for (const auto& [name, before] : start.state) compare(actual.state.at(name), expected.state.at(name), before);
    return true;
  } catch (const std::exception& error) {
    if (is_out_of_memory(error) || ends_the_device(error)) throw;
    fast_path::failed(
        "fused kernel for the optimizer",
        concat("The optimizer steps on the CPU, because its kernel does not run on ", device, ": ", first_line(error)));
    return false;
  }
}

bool is_trusted(const StepKernel& kernel, const std::vector<Parameter>& parameters) {
  static std::map<size_t, bool> tried;
  if (const auto known = tried.find(kernel.index()); known != tried.end()) return known->second;
  const auto& chosen =
      *std::ranges::max_element(parameters, {}, [](const Parameter& one) { return one.value.numel(); });
  return chosen.value.numel() == 0 || (tried[kernel.index()] = works_on(kernel, chosen));
}

}  // namespace

void run_pass(const StepKernel& kernel, const std::vector<Parameter>& parameters, const Clipping& clipping) {
  if (parameters.empty() || parameters[0].value.is_meta()) return;
  if (parameters[0].value.is_cpu() || is_trusted(kernel, parameters)) {
    fast_path::taken("fused kernel", "the optimizer");
    return launch(kernel, parameters, clipping);
  }
  Clipping on_host = clipping;
  if (clipping.totals.defined()) on_host.totals = clipping.totals.cpu();
  for (const Parameter& parameter : parameters) launch_on_host_copy(kernel, parameter, on_host);
}

AdamW adamw_rule(int64_t step, const Options& options, const std::string& prefix) {
  const auto& beta = options.get<std::vector<double>>(prefix + "betas");
  const auto filled = [&](double kept) { return 1 - std::pow(kept, static_cast<double>(step)); };
  return {.mean_share = narrow(1 - beta[0]),
          .square_share = narrow(1 - beta[1]),
          .mean_correction = narrow(1 / filled(beta[0])),
          .root_correction = narrow(1 / std::sqrt(filled(beta[1]))),
          .epsilon = narrow(options.get<double>(prefix + "eps")),
          .decay = narrow(options.get<double>(prefix + "weight_decay"))};
}

Tensor AveragingOptimizer::averaged(const Parameter& parameter, const Options& options) const {
  const double toward = toward_fast(options);
  return toward == 0 ? Tensor() : at::lerp(parameter.value.to(at::kFloat), parameter.state.at("fast"), toward);
}

void AveragingOptimizer::move_averages(const std::vector<Parameter>& parameters, const Tensors& averages, double share,
                                       const Options& options) const {
  std::vector<Parameter> all = parameters;
  for (size_t i = 0; Parameter & one : all) {
    one.gradient = one.value;  // it is not read
    one.state["ema"] = averages.at(i++);
  }
  run_pass(MovingAverage{narrow(share), narrow(toward_fast(options))}, all);
}

}  // namespace optimizers
