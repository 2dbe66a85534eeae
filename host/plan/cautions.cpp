#include "plan/cautions.h"

#include <gesso/log.h>
#include <gesso/objective.h>
#include <gesso/optimizer.h>

#include "hub/wandb.h"
#include "util/text.h"

namespace gesso {
namespace {

/// A model that is meant to draw in a few steps without CFG. Those that are not take 20 steps or more.
bool is_step_distilled(const ModelInfo& info) {
  constexpr int64_t few_steps = 10;
  return info.sampling_steps <= few_steps && info.sampling_guidance <= 1;
}

// An objective that learns a difference from the base model's own prediction keeps what that model does.
void warn_of_distillation(const Config& config, const ModelInfo& info) {
  const Chosen<Objective>& objective = config.objective.kind;
  if (!is_step_distilled(info) || !config.adapter.helper.empty() || config.trainable(Role::denoiser) == nullptr ||
      objective.component->traits(objective.options).needs_base)
    return;
  log::warn(concat(info.name, " is step-distilled, and training wears that away, so that its images in ",
                   counted(info.sampling_steps, "step"), " get worse. Set adapter.helper to a training adapter for ",
                   "it, or train the undistilled model and use the result on both."));
}

void warn_of_fine_tuning_rate(const Config& config) {
  constexpr double most_times_usual = 5.001;
  const auto usual = usual_rate(config);
  if (config.is_frozen(Role::denoiser) || !usual || config.rates.peak <= most_times_usual * *usual) return;
  log::warn(concat("optimizer.lr is ", with_digits(config.rates.peak, 3),
                   ", which is high for a full fine-tune: ", "the model may soon forget what it knew. With ",
                   config.optimizer.name, ", about ", with_digits(*usual, 3), " is usual."));
}

}  // namespace

std::optional<double> usual_rate(const Config& config) {
  constexpr double share_for_all_weights = 0.1;
  constexpr double least_factor = 0.1;  // a default near 1 is a factor on the optimizer's own estimate
  const OptimizerTraits traits = config.optimizer.component->traits(config.optimizer.options);
  if (!traits.follows_rate || traits.default_rate >= least_factor) return std::nullopt;
  const double rate = traits.default_rate * config.share_of_default_rate();
  return config.is_frozen(Role::denoiser) ? rate : rate * share_for_all_weights;
}

void warn_of_poor_choices(const Config& config, const ModelInfo& info) {
  warn_of_distillation(config, info);
  warn_of_fine_tuning_rate(config);
  if (config.wandb_project.empty()) return;
  if (const std::string obstacle = wandb::obstacle(config.wandb_project); !obstacle.empty())
    log::warn(concat("trackers.wandb is set, but nothing is reported there: ", obstacle, "."));
}

}  // namespace gesso
