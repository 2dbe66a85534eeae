#pragma once

#include <gesso/optimizer.h>

#include <memory>

namespace optimizers {

enum class StateBits : bool { fp32, eight };

std::unique_ptr<gesso::Optimizer> adamw(StateBits bits);
std::unique_ptr<gesso::Optimizer> lion(StateBits bits);
std::unique_ptr<gesso::Optimizer> adafactor();
std::unique_ptr<gesso::Optimizer> came();
std::unique_ptr<gesso::Optimizer> muon();
std::unique_ptr<gesso::Optimizer> prodigy();
std::unique_ptr<gesso::Optimizer> prodigy_schedule_free();
std::unique_ptr<gesso::Optimizer> schedule_free();
std::unique_ptr<gesso::Optimizer> sgd();

/// For an optimizer that is right on shards and on bf16.
inline gesso::OptimizerTraits with_rates(double usual, double lowest, double highest) {
  return {
      .default_rate = usual, .lowest_rate = lowest, .highest_rate = highest, .takes_shards = true, .takes_bf16 = true};
}

inline gesso::Option number(std::string name, double fallback, std::string help, double min = 0,
                            double max = INFINITY) {
  return {.name = std::move(name),
          .type = gesso::OptionType::number,
          .fallback = fallback,
          .help = std::move(help),
          .min = min,
          .max = max};
}

inline gesso::Option integer(std::string name, int64_t fallback, std::string help, double min, double max = INFINITY) {
  gesso::Option option = number(std::move(name), 0, std::move(help), min, max);
  option.type = gesso::OptionType::integer;
  option.fallback = fallback;
  return option;
}

inline gesso::Option flag(std::string name, bool fallback, std::string help) {
  return {.name = std::move(name), .type = gesso::OptionType::boolean, .fallback = fallback, .help = std::move(help)};
}

inline constexpr double highest_beta = 0.999999;

inline gesso::Option betas(double first, double second, double min = 0) {
  return {.name = "betas",
          .type = gesso::OptionType::numbers,
          .fallback = std::vector{first, second},
          .help = "How slowly the two averages move",
          .min = min,
          .max = highest_beta};
}

inline gesso::Option epsilon(double fallback = 1e-8) {
  return number("eps", fallback, "Added to the denominator", 1e-30);
}

inline gesso::Option weight_decay(double fallback) {
  return number("weight_decay", fallback, "Each step shrinks the weights by this times the rate");
}

inline gesso::Option clip_threshold() {
  return number("clip_threshold", 1, "The largest root mean square of a tensor's step, before the rate", 1e-6);
}

inline gesso::Option first_estimate() { return number("d0", 1e-6, "The first estimate", 1e-12); }

inline gesso::Option estimate_factor() {
  return number("d_coef", 1, "Multiplies the estimate: the setting to tune", 1e-6);
}

inline gesso::Option beta3() {
  gesso::Option option =
      number("beta3", 0, "How slowly the estimate forgets; the root of the second beta if unset", 0, highest_beta);
  option.fallback = {};
  return option;
}

inline double third_beta(const gesso::Options& options) {
  const auto* given = options.find<double>("beta3");
  return given != nullptr ? *given : std::sqrt(options.get<std::vector<double>>("betas")[1]);
}

/// Where a schedule-free optimizer's average lies, from the parameter at 0 to its fast point at 1.
inline double toward_average(const gesso::Options& options) {
  return 1 - 1 / options.get<std::vector<double>>("betas")[0];
}

inline gesso::Tensor fp32_zeros(const gesso::Tensor& value, at::IntArrayRef shape) {
  return at::zeros(shape, value.options().dtype(at::kFloat));
}

/// In the shape of a mean along that axis.
inline gesso::Tensor zeros_without(const gesso::Tensor& value, int64_t axis) {
  gesso::Shape shape = value.sizes().vec();
  shape[axis] = 1;
  return fp32_zeros(value, shape);
}

}  // namespace optimizers
