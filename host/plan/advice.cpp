#include "plan/advice.h"

#include "plan/disk.h"
#include "util/text.h"

namespace gesso {
namespace {

constexpr double much_faster = 1.25;
/// In seconds. A shorter run is not worth changing.
constexpr double long_run = 600;

class Adviser {
 public:
  Adviser(const Plan& plan, const OpenedModel& opened, const RunTime& time)
      : plan_(plan), denoiser_(opened.network(Role::denoiser)), time_(time), own_(plan, denoiser_) {}

  std::string quantizing() const {
    const auto& settings = plan_.forecast.quantized;
    if (!settings) return "";
    const double seconds = corrected(StepTime(plan_, denoiser_, *settings).mean_step());
    if (seconds >= time_.step) return "";
    return concat("As planned a step takes ", with_digits(time_.step, 2), " s. With memory.quantize = \"",
                  settings->quantize, "\", which rounds the frozen weights, it takes ", gain(seconds), " and swaps ",
                  counted(settings->swapped, "block"), ".");
  }

  std::string narrow_products() const {
    const Card* card = plan_.execution.device.card();
    if (card == nullptr || !plan_.execution.traits.frozen_format.empty() || !plan_.config.is_frozen(Role::denoiser))
      return "";
    MemorySettings settings = plan_.execution.memory;
    if (plan_.forecast.quantized && plan_.forecast.quantized->quantize == format) settings = *plan_.forecast.quantized;
    // Weights that are narrower already would no longer fit.
    if (settings.quantize == "nf4" || plan_.forecast.work.packed_values > 0) return "";
    settings.quantize = format;
    const double rate = card_speeds(*card, plan_.execution.type, format).eight_bit_flops;
    const double seconds = corrected(StepTime(plan_, denoiser_, settings).with_8_bit_products(rate).mean_step());
    const std::string setting = setting_for_narrow_products();
    if (setting.empty() || rate < much_faster * plan_.forecast.pace.speeds.flops || time_.step < much_faster * seconds)
      return "";
    return concat("With ", setting, ", which multiplies in 8 bits, a step takes ", gain(seconds), ".");
  }

  std::string lower_resolution() const {
    for (const int64_t side : {768, 512}) {
      const double seconds = corrected(own_.mean_step(side));
      if (time_.step >= much_faster * seconds)
        return concat("With data.resolution = ", side, ", which learns less fine detail, a step takes at most ",
                      gain(seconds), ".");
    }
    return "";
  }

  std::string fewer_samples() const {
    const int64_t rounds = sample_rounds(plan_);
    const double all = time_.total();
    if (all < much_faster * (all - time_.sampling)) return "";
    const std::string start = concat("Samples take ", format_duration(time_.sampling), " of that. ");
    constexpr int64_t enough = 3;  // at the start, halfway and at the end
    if (rounds <= 2 * enough) return start + "Fewer sample.prompts or sample.steps save time in proportion.";
    return concat(start, "With sample.every = ", (plan_.schedule.steps + 1) / 2, " the run takes ",
                  format_duration(all - time_.sampling * (1 - enough / static_cast<double>(rounds))), ".");
  }

 private:
  static constexpr const char* format = "int8";

  /// In proportion to the plan's own step, so that a gain does not depend on which runs have been measured.
  double corrected(double calculated) const { return calculated * time_.step / own_.mean_step(); }

  std::string gain(double seconds) const {
    return concat(with_digits(seconds, 2), " s (", with_digits(time_.step / seconds, 2), " times as fast)");
  }

  /// The strategy's option that asks for such products. Empty if it has none that this device can run.
  std::string setting_for_narrow_products() const {
    const Chosen<Strategy>& strategy = plan_.execution.strategy;
    const Platform platform = plan_.execution.platform();
    for (const Option& option : strategy.component->options()) {
      if (std::ranges::count(option.words, format) == 0) continue;
      Options options = strategy.options;
      options.set(option.name, std::string(format));
      const StrategyTraits traits = strategy.component->traits(platform, options);
      if (traits.obstacle.empty() && traits.frozen_format == format)
        return concat("compile.", option.name, " = \"", format, "\"");
    }
    return "";
  }

  const Plan& plan_;
  const Network& denoiser_;
  const RunTime& time_;
  StepTime own_;
};

}  // namespace

std::vector<std::string> faster_settings(const Plan& plan, const OpenedModel& opened, const RunTime& time) {
  if (!plan.forecast.refusal.empty()) return {};
  const Adviser adviser(plan, opened, time);
  std::vector<std::string> all{adviser.quantizing()};
  if (time.total() >= long_run)
    all.insert(all.end(), {adviser.narrow_products(), adviser.lower_resolution(), adviser.fewer_samples()});
  std::erase(all, "");
  return all;
}

std::string disk_streaming(const Plan& plan, const OpenedModel& opened) {
  const MemorySettings& settings = plan.execution.memory;
  if (!streams_from_disk(plan, settings) || !plan.forecast.refusal.empty()) return "";
  const BlockBytes bytes = block_bytes(plan, opened.network(Role::denoiser), settings);
  const std::string swapped = format_bytes(std::llround(bytes.swapped));
  const Config::Memory& memory = plan.config.memory;
  const Budgets& budgets = plan.execution.budgets;
  std::string cause;
  std::vector<std::string> ways;
  if (memory.pin == false) {
    cause = "memory.pin is false";
    ways.push_back(concat("remove memory.pin, which takes ", swapped, " of RAM"));
  } else if (plan.execution.on_gpu()) {
    cause = concat("they fit neither in VRAM nor in the ", format_bytes(budgets.host.value_or(0)),
                   " of RAM that it may use");
    const int64_t needed = plan.forecast.peaks.step.host.total() + std::llround(bytes.swapped);
    ways.push_back(
        concat(memory.host_budget ? "raise memory.host_budget to " : "free or add RAM, to ", format_bytes(needed)));
  } else if (memory.swapped) {
    cause = "memory.stream asks for that";
    ways.emplace_back("remove memory.stream");
  } else {
    cause = concat("they do not fit in ", format_bytes(budgets.device.value_or(0)));
    ways.push_back(concat(memory.budget ? "raise memory.budget by " : "free or add RAM, by ", swapped));
  }
  if (const auto& other = plan.forecast.quantized; other && !streams_from_disk(plan, *other))
    ways.insert(ways.begin(), concat("set memory.quantize = \"", other->quantize, "\""));
  return concat("This run streams ", swapped, " of the model's weights from disk in every micro-batch, because ", cause,
                ". That can be several times slower. To avoid it, ", join(ways, ", or "), ".");
}

}  // namespace gesso
