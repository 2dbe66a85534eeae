#include <gesso/ops.h>
#include <gesso/runtime/op_table.h>

#include <set>

#include "config/components.h"
#include "doctor/doctor.h"
#include "memory/device.h"
#include "plugins/catalog.h"
#include "util/text.h"

namespace gesso::doctor {
namespace {

constexpr uint64_t trials = 4;

/// A back end may pass on the trials' odd shapes, and take those of a real model.
std::shared_ptr<const void> usual_attention(Trial& trial) {
  const Shape shape{1, 128, 2, 64};
  return std::make_shared<const ops::Attention>(
      ops::Attention{.q = trial.input(shape), .k = trial.input(shape), .v = trial.input(shape)});
}

/// Nothing if it has passed every trial on to the next kernel, and otherwise its fault, which may be empty.
std::optional<std::string> outcome_of(Kernel kernel, at::TensorOptions compute) {
  bool ran = false;
  kernel.fast = [&ran, fast = kernel.fast](const void* op) {
    Tensor result = fast(op);
    ran |= result.defined();
    return result;
  };
  if (kernel.op == ops::Attention::name) kernel.example = usual_attention;
  for (uint64_t seed = 0; seed < trials; ++seed) {
    if (auto fault = try_kernel(kernel, compute, seed)) return fault;
  }
  return ran ? std::optional("") : std::nullopt;
}

void try_strategy(const std::string& name, const Strategy& strategy, const Platform& platform,
                  std::set<std::string>& tried, Section& section) {
  const Options options = default_options(strategy);
  if (const std::string obstacle = strategy.traits(platform, options).obstacle; !obstacle.empty())
    return section.findings.push_back({concat(name, " is not available: ", obstacle)});
  std::map<std::string, std::vector<std::string>> lists;
  for (const Kernel& kernel : strategy.kernels(platform, options)) {
    if (!tried.insert(name_of(kernel)).second) continue;
    const auto fault = outcome_of(kernel, at::device(platform.device).dtype(platform.type));
    if (!fault) {
      lists[" passes on "].push_back("the " + name_of(kernel));
    } else if (!fault->empty()) {
      section.findings.push_back({concat("The ", name_of(kernel), ": ", *fault,
                                         ". Runs use the next version in its place; report it with this text"),
                                  Finding::warning});
    } else if (kernel.op == ops::Attention::name) {
      lists[" runs attention with "].push_back(kernel.label);
    } else {
      lists[" runs "].push_back(kernel.op);
    }
  }
  for (const auto& [verb, names] : lists) section.findings.push_back({concat(name, verb, join(names))});
}

}  // namespace

Section kernels(Catalog& catalog, const std::string& device_name) {
  Section section{"Kernels"};
  try {
    const Device device(device_name);
    device.activate();
    const Platform platform = device.platform(device.compute_type({}), user_cache_folder() / "encoded");
    section.findings.push_back({concat("On ", platform.device, " in ", name_of(platform.type), ", with ",
                                       format_bytes(device.usable_bytes().value_or(0)), " for a run")});
    const Tensor ones = at::ones({8, 8}, at::device(platform.device).dtype(platform.type));
    if (ones.mm(ones).sum().item<double>() != 512) fail("A matrix product is wrong. Check the hardware.");
    std::set<std::string> tried;
    for (const auto& [name, strategy] : strategies_by_priority(catalog))
      try_strategy(name, *strategy, platform, tried, section);
  } catch (const Error& error) {
    section.findings.push_back({error.what(), Finding::failure});
  } catch (const std::exception& error) {
    section.findings.push_back(
        {first_line(error) + ". Check `nvidia-smi`, or build Gesso from source on this machine, with ./dev build",
         Finding::failure});
  }
  return section;
}

}  // namespace gesso::doctor
