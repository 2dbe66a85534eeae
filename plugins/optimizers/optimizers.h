#pragma once

#include <gesso/optimizer.h>

#include <memory>

namespace optimizers {

enum class StateBits : bool { fp32, eight };

std::unique_ptr<gesso::Optimizer> adamw(StateBits bits);
std::unique_ptr<gesso::Optimizer> lion(StateBits bits);
std::unique_ptr<gesso::Optimizer> adafactor();
std::unique_ptr<gesso::Optimizer> prodigy();
std::unique_ptr<gesso::Optimizer> schedule_free();
std::unique_ptr<gesso::Optimizer> sgd();

/// Every optimizer here is right on shards and on bf16.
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

inline gesso::Option epsilon() { return number("eps", 1e-8, "Added to the denominator", 1e-30); }

inline gesso::Option weight_decay(double fallback) {
  return number("weight_decay", fallback, "Each step shrinks the weights by this times the rate");
}

inline gesso::Tensor fp32_zeros(const gesso::Tensor& value, at::IntArrayRef shape) {
  return at::zeros(shape, value.options().dtype(at::kFloat));
}

}  // namespace optimizers
