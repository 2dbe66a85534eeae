#pragma once

#include "plan/plan.h"

namespace gesso {

/// Adds room for what a trace does not see of a CPU: the libraries' workspaces. A GPU's are in its forecast.
Bytes with_headroom(const Plan& plan, const Phase& phase);

/// The values to try for a switch, the cheaper first.
std::vector<bool> either(std::optional<bool> chosen, bool possible = true);

bool can_shard(const Plan& plan);

/// Tries memory settings on a plan by tracing it, and remembers each trace.
class Chooser {
 public:
  Chooser(Plan& plan, const OpenedModel& opened, std::optional<std::string> fixed_quantize);

  void use(const Chosen<Strategy>& strategy);
  void shard_over(int64_t ranks);

  /// What the config, the strategy and the optimizer leave open.
  MemoryChoices space() const;

  /// Leaves the plan with those settings, and with tiled samples if they would not fit otherwise.
  Bytes needs(MemorySettings settings);

  /// Leaves the plan with the result, if there is one.
  std::optional<MemorySettings> fit(const MemoryChoices& within, const Budgets& budgets);

  /// Settings with narrower weights, if the plan's block swap costs much beside them.
  std::optional<MemorySettings> quantized_alternative();

  /// Leaves the plan at its leanest.
  std::string explain_misfit();
  std::string shortfall(const Bytes& least, const std::string& what) const;

 private:
  double cost(const MemorySettings& settings) const;

  /// Tries, one at a time, the settings that hold the choice back.
  std::string way_out(const MemoryChoices& allowed);

  Plan& plan_;
  const OpenedModel& opened_;
  Config::Memory memory_;
  const Network& denoiser_;
  std::optional<std::string> fixed_quantize_;
  std::map<MemorySettings, std::pair<Peaks, int64_t>> traced_;
};

}  // namespace gesso
