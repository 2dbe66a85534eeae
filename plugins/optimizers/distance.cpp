#include "distance.h"

#include "optimizers.h"

namespace optimizers {

using namespace gesso;

namespace {

/// Flattens from that axis on.
Tensor sample_of(const Tensor& x, int64_t axis) { return x.flatten(axis).slice(axis, 0, std::nullopt, 11); }

bool adapts(const Update& update, const Options& options) {
  const auto last = options.get<int64_t>("prodigy_steps");
  return last == 0 || update.number < last;
}

}  // namespace

TensorMap Distance::initial_state(const Tensor& value, const Options& options) {
  const Tensor sample = sample_of(value, 0);
  TensorMap state{{"start", fp32_zeros(value, sample.sizes()).copy_(sample)}};
  if (options.get<bool>("use_speed")) {
    state["progress"] = fp32_zeros(value, 1);
    for (const char* name : {"farthest_l1", "farthest_l2"}) state[name] = fp32_zeros(value, 1).fill_(1e-8);
  } else {
    state["sum"] = fp32_zeros(value, sample.sizes());
  }
  return state;
}

Distance::Distance(std::string prefix, const Update& update, const Options& options)
    : prefix_(std::move(prefix)),
      update_(update),
      options_(options),
      d_(update.numbers.try_emplace(prefix_ + "d", options.get<double>("d0")).first->second),
      weight_(d_ * d_ / std::sqrt(options.get<double>("d0"))),
      sums_(at::zeros({2}, update.parameters.at(0).value.options().dtype(at::kDouble))) {}

void Distance::observe(const Stack& stack, const Tensor& gradients, const Tensor& fast) {
  if (!adapts(update_, options_)) return;
  const Tensor sample = sample_of(gradients, 1);
  const Tensor way = stack.state("start") - sample_of(fast, 1);
  const Tensor progress = sum_of_each(sample * way);
  if (options_.get<bool>("use_speed")) {
    sums_[0].add_(speed(stack, way, progress).sum());
    return;
  }
  const Tensor sum =
      stack.changed("sum", [&](const Tensor& state) { state.mul_(third_beta(options_)).add_(sample, weight_); });
  sums_[0].add_(progress.sum());
  sums_[1].add_(at::linalg_vector_norm(sum, 1));
}

// SPEED has no denominator. Each tensor's recent progress counts less, the farther that tensor has ever been.
Tensor Distance::speed(const Stack& stack, const Tensor& way, const Tensor& progress) const {
  const int64_t first_step = options_.get<bool>("use_adopt") ? 2 : 1;
  const double share = update_.number == first_step ? 1 : std::pow(static_cast<double>(update_.number), -0.75);
  const auto farthest = [&](const char* name, double order) {
    return stack.changed(name, [&](const Tensor& state) { state.clamp_min_(norm_of_each(way, order)); });
  };
  const Tensor recent = stack.changed("progress", [&](const Tensor& state) { state.lerp_(progress, share); });
  return recent / farthest("farthest_l1", 1) / (farthest("farthest_l2", 2) + 1).square_();
}

void Distance::move_on(const std::vector<Distance>& all) {
  if (all[0].sums_.is_meta() || !adapts(all[0].update_, all[0].options_)) return;
  Tensors sums;
  for (const Distance& one : all) sums.push_back(one.sums_);
  const Tensor on_host = at::stack(sums).cpu();
  for (int64_t i = 0; const Distance& one : all) {
    const Tensor own = on_host[i++];
    one.move_on(one.weight_ * own[0].item<double>(), own[1].item<double>());
  }
}

void Distance::move_on(double term, double denominator) const {
  const double most_growth = std::pow(2, 0.25);
  const auto coefficient = options_.get<double>("d_coef");
  double& numerator = update_.numbers[prefix_ + "numerator"];
  const double before = numerator;
  // Until d has first grown, steps that lead back are not held against it.
  numerator = third_beta(options_) * before + (d_ > options_.get<double>("d0") ? term : std::max(term, 0.0));

  double proposed = 0;
  if (options_.get<bool>("use_speed")) {
    double& highest = update_.numbers[prefix_ + "highest_numerator"];
    if (numerator >= highest && before > 0)
      proposed = d_ * std::min(most_growth, std::sqrt(numerator / before)) * std::pow(coefficient, 0.125);
    highest = std::max(highest, numerator);
  } else if (denominator > 0) {
    const double found = numerator / denominator;
    proposed = coefficient * (options_.get<bool>("d_limiter") ? std::min(found, d_ * most_growth) : found);
  }
  update_.numbers[prefix_ + "d"] = std::max(d_, proposed);
}

}  // namespace optimizers
