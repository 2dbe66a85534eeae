#include "train/updater.h"

#include "util/random.h"

namespace gesso {
namespace {

Tensor gradient_of(const Trained& trained) {
  // A weight that does not reach the output has no gradient.
  Tensor& gradient = trained.value.mutable_grad();
  if (!gradient.defined()) gradient = at::zeros_like(trained.value);
  return gradient;
}

/// As in diffusers, the average forgets quickly at first, so that a short run's is not mostly the untrained model.
double ema_decay(double most, int64_t applied) {
  const auto done = static_cast<double>(applied - 1);
  return applied == 1 ? 0 : std::min(most, (1 + done) / (10 + done));
}

}  // namespace

Updater::Updater(const Config& config, std::vector<Trained> trained) : config_(config), trained_(std::move(trained)) {
  const at::NoGradGuard no_grad;
  for (Trained& one : trained_) {
    one.state = config.optimizer.component->initial_state(one.value.detach(), config.optimizer.options);
    if (config.train.ema_decay == 0) continue;
    const bool moves = config.train.ema_on_host && !one.value.is_meta();
    one.average = one.value.detach().to(moves ? at::kCPU : one.value.device(), at::kFloat, false, /*copy=*/true);
  }
}

TensorMap Updater::values() const {
  TensorMap all;
  for (const Trained& one : trained_) all[one.name] = one.value;
  return all;
}

TensorMap Updater::gradients() const {
  TensorMap all;
  for (const Trained& one : trained_) all[one.name] = gradient_of(one);
  return all;
}

TensorMap Updater::state() const {
  TensorMap all;
  for (const Trained& one : trained_) {
    for (const auto& [name, tensor] : one.state) all[concat(one.name, "/", name)] = tensor;
    if (one.average.defined()) all[one.name + "/gesso.ema"] = one.average;
  }
  return all;
}

Tensor Updater::gradient_norm() const {
  Tensors all;
  std::ranges::transform(trained_, std::back_inserter(all), gradient_of);
  return at::stack(at::_foreach_norm(all, 2, at::kFloat)).norm();
}

void Updater::drop_gradients() const {
  for (const Trained& one : trained_) one.value.mutable_grad().reset();
}

Parameter Updater::parameter(const Trained& trained) const {
  return {.value = trained.value.detach(), .state = trained.state, .rows = trained.value.size(0)};
}

Tensor Updater::for_use(const Trained& trained) const {
  return config_.optimizer.component->averaged(parameter(trained), config_.optimizer.options);
}

void Updater::step(double factor, Rates rates, Counters& counters) const {
  const at::NoGradGuard no_grad;
  Update update{.number = ++counters.applied, .numbers = counters.optimizer, .sum_over_ranks = [](const Tensor&) {}};
  Random random(config_.train.seed, Purpose::rounding, update.number);
  Tensors gradients;
  for (const Trained& one : trained_) {
    Parameter& added = update.parameters.emplace_back(parameter(one));
    added.gradient = gradients.emplace_back(gradient_of(one));
    added.rate = one.in_text_encoder ? rates.text_encoders : rates.denoiser;
    added.seed = random.next();
  }
  if (factor != 1) at::_foreach_mul_(gradients, factor);
  config_.optimizer.component->step(update, config_.optimizer.options);
  drop_gradients();

  for (const Trained& one : trained_) {
    if (!one.average.defined()) continue;
    const Tensor used = for_use(one);
    one.average.lerp_((used.defined() ? used : one.value).to(one.average.options()), 1 - ema_decay(config_.train.ema_decay, update.number));
  }
}

void Updater::with_weights(Weights which, const std::function<void()>& use) const {
  const at::NoGradGuard no_grad;
  std::vector<std::pair<Tensor, Tensor>> set_aside;
  const auto restore = [&] {
    for (const auto& [value, kept] : set_aside) value.copy_(kept);
  };
  try {
    for (const Trained& one : trained_) {
      const Tensor other = which == Weights::ema ? one.average : for_use(one);
      if (!other.defined()) continue;
      set_aside.emplace_back(one.value, one.value.to(at::kCPU, one.value.scalar_type(), false, /*copy=*/true));
      one.value.copy_(other);
    }
    use();
  } catch (...) {
    restore();
    throw;
  }
  restore();
}

}  // namespace gesso
