// How `OptimizerState` applies the gradients, and moves the average on.

#include "memory/transfer.h"
#include "step/optimizer_state.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

/// As in diffusers, the average forgets quickly at first, so that a short run's is not mostly the untrained model.
double ema_decay(double most, int64_t applied) {
  const auto done = static_cast<double>(applied - 1);
  return applied == 1 ? 0 : std::min(most, (1 + done) / (10 + done));
}

}  // namespace

// The bus runs both ways at once: one turn's results leave on the side stream while the next turn's tensors arrive.
void OptimizerState::in_turns(bool through_host, const std::function<Results(std::span<Trained>)>& use) {
  std::optional<SideCopy> leaving;
  for (auto next = trained_.begin(); next != trained_.end(); note_progress()) {
    const auto first = next;
    for (int64_t values = 0; next != trained_.end() && (!through_host || values + next->padded_values() <= largest_);)
      values += next++->padded_values();
    const Results results = use({first, next});
    if (results.on_device.empty()) continue;
    leaving.emplace(stream_, results.on_device, [&] {
      for (size_t i = 0; const Tensor& home : results.homes) home.copy_(results.on_device[i++], /*non_blocking=*/true);
    });
    if (!setup_.copies_beside) leaving.reset();
  }
}

Update OptimizerState::update_of(std::span<Trained> some, const std::vector<double>& rates, Random& seeds,
                                 Counters& counters) {
  Update update{.number = counters.applied + 1,
                .numbers = counters.optimizer,
                .sum_over_ranks = [this](const Tensor& x) { setup_.shards.sum(x.view(-1))(); }};
  for (Trained& one : some) {
    Parameter& present = update.parameters.emplace_back(parameter(one));
    present.gradient = gradient_of(one);
    present.rate = rates.at(one.trainable) * one.rate_ratio;
    present.seed = seeds.next();
  }
  return update;
}

void OptimizerState::apply(const Update& update, std::span<Trained> some) const {
  if (placed_ == nullptr) return config_.optimizer.component->step(update, config_.optimizer.options);
  std::vector<ParameterPlace> places;
  std::ranges::transform(some, std::back_inserter(places), &Trained::place);
  placed_->step_at(update, places, config_.optimizer.options);
}

void OptimizerState::scale_and_clamp(const Update& update, double factor) const {
  Tensors gradients;
  if (setup_.flat) {
    gradients.push_back(gradients_);
  } else {
    for (const Parameter& one : update.parameters) gradients.push_back(one.gradient);
  }
  if (factor != 1) at::_foreach_mul_(gradients, factor);
  if (const double most = config_.train.max_grad_value; most > 0) {
    at::_foreach_clamp_min_(gradients, -most);
    at::_foreach_clamp_max_(gradients, most);
  }
}

OptimizerState::Results OptimizerState::move_averages(std::span<Trained> some, const std::vector<Parameter>& stepped,
                                                      int64_t applied) const {
  Results results;
  if (config_.train.ema_decay == 0) return results;
  Tensors averages;
  for (const Trained& one : some) {
    averages.push_back(one.average_on_host ? to_device(one.average, setup_.device) : one.average);
    if (one.average_on_host) results.add(one.average, averages.back());
  }
  const double share = 1 - ema_decay(config_.train.ema_decay, applied);
  const Optimizer& optimizer = *config_.optimizer.component;
  const Options& options = config_.optimizer.options;
  if (const auto* mover = static_cast<const MovesAverages*>(optimizer.extension(MovesAverages::name))) {
    mover->move_averages(stepped, averages, share, options);
    return results;
  }
  for (size_t i = 0; const Parameter& one : stepped) {
    const Tensor used = optimizer.averaged(one, options);
    averages[i++].lerp_((used.defined() ? used : one.value).to(at::kFloat), share);
  }
  return results;
}

void OptimizerState::step(double factor, const std::vector<double>& rates, Counters& counters) {
  const at::NoGradGuard no_grad;
  Random seeds(config_.train.seed, Purpose::rounding, counters.applied + 1);
  in_turns(setup_.on_host, [&](std::span<Trained> some) {
    const Update update = update_of(some, rates, seeds, counters);
    scale_and_clamp(update, factor);
    apply(update, some);
    if (!setup_.on_host) return Results();
    Results results = move_averages(some, update.parameters, update.number);
    for (size_t i = 0; const Trained& one : some) {
      const Parameter& stepped = update.parameters[i++];
      if (one.value_on_host) results.add(one.value, stepped.value);
      for (const auto& [name, tensor] : one.state) results.add(tensor, stepped.state.at(name));
    }
    return results;
  });
  finish_step(counters);
}

void OptimizerState::step_ahead(const StepsAhead::Clipping& clipping, const std::vector<double>& rates,
                                Counters& counters) {
  const at::NoGradGuard no_grad;
  Random seeds(config_.train.seed, Purpose::rounding, counters.applied + 1);
  ahead_->step_ahead(update_of(trained_, rates, seeds, counters), clipping, config_.optimizer.options);
}

void OptimizerState::finish_step(Counters& counters) {
  const at::NoGradGuard no_grad;
  ++counters.applied;
  if (averages_.defined() && !uses_other_values_) {
    averages_.lerp_(values_, 1 - ema_decay(config_.train.ema_decay, counters.applied));
  } else if (config_.train.ema_decay > 0 && !setup_.on_host) {
    in_turns(config_.train.ema_on_host, [&](std::span<Trained> some) {
      std::vector<Parameter> stepped;
      for (const Trained& one : some) stepped.push_back(parameter(one));
      return move_averages(some, stepped, counters.applied);
    });
  }
  drop_gradients();
}

}  // namespace gesso
