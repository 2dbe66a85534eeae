#include "step/kernels.h"

#include <gesso/ops.h>
#include <gesso/optimizer.h>
#include <gesso/runtime/fast_path_log.h>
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

/// The default options, and then each other word of each option, with the name to report it by.
std::vector<std::pair<std::string, Options>> variants_of(const std::string& name, const Strategy& strategy) {
  std::vector<std::pair<std::string, Options>> variants{{name, default_options(strategy)}};
  for (const Option& option : strategy.options()) {
    for (const std::string& word : option.words) {
      if (option.fallback == Value(word)) continue;
      variants.emplace_back(concat(name, " with ", option.name, " = \"", word, "\""), default_options(strategy))
          .second.set(option.name, word);
    }
  }
  return variants;
}

/// `tried` has the kernels and the obstacles that have been reported.
void try_strategy(const std::string& name, const Strategy& strategy, const Options& options, const Platform& platform,
                  std::set<std::string>& tried, Section& section) {
  const StrategyTraits traits = strategy.traits(platform, options);
  if (!traits.obstacle.empty()) {
    if (tried.insert(traits.obstacle).second)
      section.findings.push_back({concat(name, " is not available: ", traits.obstacle)});
    return;
  }
  const FrozenLayers frozen = frozen_layers_of(strategy, platform, options);
  std::map<std::string, std::vector<std::string>> lists;
  for (Kernel kernel : strategy.kernels(platform, options)) {
    if (!tried.insert(name_of(kernel) + (kernel.op == ops::Linear::name ? traits.frozen_format : "")).second) continue;
    if (kernel.op == ops::Attention::name) kernel.example = usual_attention;
    const auto [taken, fault] = try_kernel(kernel, at::device(platform.device).dtype(platform.type), trials, frozen);
    if (fault) {
      section.findings.push_back({concat("The ", name_of(kernel), ": ", *fault,
                                         ". Runs use the next version in its place; report it with this text"),
                                  Finding::warning});
    } else if (taken == 0) {
      lists[" never ran "].push_back("the " + name_of(kernel));
    } else if (kernel.op == ops::Attention::name) {
      lists[" runs attention with "].push_back(kernel.label);
    } else {
      lists[" runs "].push_back(frozen.format == Format::plain ? kernel.op : "the " + name_of(kernel));
    }
  }
  for (const auto& [verb, names] : lists) section.findings.push_back({concat(name, verb, join(names))});
}

/// How far two steps move a matrix.
Tensor movement(const Optimizer& optimizer, at::Device device) {
  const at::NoGradGuard no_grad;
  const Options options = default_options(optimizer);
  const Tensor start = at::linspace(-0.01, 0.02, int64_t{7} * 77).view({7, 77});
  Parameter parameter{.value = start.to(device, at::kFloat, false, /*copy=*/true),
                      .rate = optimizer.traits(options).default_rate,
                      .rows = 7};
  parameter.state = optimizer.initial_state(parameter.value, options);
  std::map<std::string, double> numbers;
  for (int64_t number = 1; number <= 2; ++number) {
    parameter.gradient = (1000 * start).sin().to(device);
    optimizer.step(
        {.parameters = {parameter}, .number = number, .numbers = numbers, .sum_over_ranks = [](const Tensor&) {}},
        options);
  }
  return parameter.value.cpu() - start;
}

void try_optimizers(Catalog& catalog, at::Device gpu, Section& section) {
  std::vector<std::string> agreeing;
  for (const auto& [name, component] : catalog.usable(kind::optimizer)) {
    const auto& optimizer = dynamic_cast<const Optimizer&>(*component);
    const Tensor expected = movement(optimizer, at::kCPU);
    if ((movement(optimizer, gpu) - expected).norm().item<double>() <= 0.02 * expected.norm().item<double>()) {
      agreeing.push_back(name);
    } else {
      section.findings.push_back({concat("The optimizer ", name,
                                         " steps otherwise than on the CPU. Use another, and report it with this text"),
                                  Finding::failure});
    }
  }
  section.findings.push_back({"These optimizers step as on the CPU: " + join(agreeing)});
  for (const auto& [path, warning] : fast_path::so_far().failed)
    section.findings.push_back({warning, Finding::warning});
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
    for (const auto& [name, strategy] : strategies_by_priority(catalog)) {
      for (const auto& [variant, options] : variants_of(name, *strategy))
        try_strategy(variant, *strategy, options, platform, tried, section);
    }
    if (platform.device.is_cuda()) try_optimizers(catalog, platform.device, section);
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
