#include <gesso/plugin.h>
#include <gesso/scheduler.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace {

using namespace gesso;

double share(int64_t part, int64_t whole) {
  return std::min(1.0, static_cast<double>(part) / static_cast<double>(std::max<int64_t>(1, whole)));
}

double after_warmup(const Schedule& s) { return share(s.done - s.warmup, s.total - s.warmup); }

double half_cosine(double done) { return (1 + std::cos(std::numbers::pi * done)) / 2; }

/// A straight climb from 0 to the peak, and then a curve from the peak towards the final rate.
class WarmupThen final : public Scheduler {
 public:
  /// The share of the fall that is still to come.
  using Curve = double (*)(const Schedule&, const Options&);

  WarmupThen(std::string summary, Curve curve, std::vector<Option> options)
      : summary_(std::move(summary)), curve_(curve), options_(std::move(options)) {}

  std::string summary() const override { return summary_; }
  std::vector<Option> options() const override { return options_; }

  double rate(const Schedule& s, const Options& options) const override {
    if (s.done < s.warmup) return s.peak * share(s.done, s.warmup);
    return std::lerp(s.final, s.peak, curve_(s, options));
  }

 private:
  std::string summary_;
  Curve curve_;
  std::vector<Option> options_;
};

double constant(const Schedule& /*s*/, const Options& /*options*/) { return 1; }
double linear(const Schedule& s, const Options& /*options*/) { return 1 - after_warmup(s); }
double cosine(const Schedule& s, const Options& /*options*/) { return half_cosine(after_warmup(s)); }

double cosine_with_restarts(const Schedule& s, const Options& options) {
  const auto cycles = static_cast<double>(options.get<int64_t>("cycles"));
  return s.done >= s.total ? 0 : half_cosine(std::fmod(cycles * after_warmup(s), 1));
}

double polynomial(const Schedule& s, const Options& options) {
  return std::pow(1 - after_warmup(s), options.get<double>("power"));
}

double warmup_stable_decay(const Schedule& s, const Options& options) {
  const int64_t asked = std::llround(options.get<double>("decay_share") * static_cast<double>(s.total));
  const int64_t length = std::max<int64_t>(1, std::min(asked, s.total - s.warmup));
  const double done = std::max(0.0, share(s.done - (s.total - length), length));
  const auto& shape = options.get<std::string>("decay");
  return shape == "cosine" ? half_cosine(done) : 1 - (shape == "linear" ? done : std::sqrt(done));
}

}  // namespace

GESSO_PLUGIN("schedulers", GESSO_VERSION,
             "scheduler:constant scheduler:linear scheduler:cosine scheduler:cosine_with_restarts "
             "scheduler:polynomial scheduler:warmup_stable_decay") {
  using enum OptionType;
  const auto add = [&](const char* name, const char* summary, WarmupThen::Curve curve,
                       std::vector<Option> options = {}) {
    registry.add(name, std::make_unique<WarmupThen>(summary, curve, std::move(options)));
  };
  add("constant", "Stays at the rate", constant);
  add("linear", "Falls in a straight line", linear);
  add("cosine", "Falls along half a cosine", cosine);
  add("cosine_with_restarts", "Falls along half a cosine several times, and jumps back between them",
      cosine_with_restarts,
      {{.name = "cycles", .type = integer, .fallback = 1, .help = "How many times it falls", .min = 1, .max = 1e6}});
  add("polynomial", "Falls as a power of the steps that are left", polynomial,
      {{.name = "power", .type = number, .fallback = 1.0, .help = "1 is a straight line", .min = 0.01, .max = 100}});
  add("warmup_stable_decay", "Stays at the rate, and falls only at the end", warmup_stable_decay,
      {{.name = "decay_share",
        .type = number,
        .fallback = 0.1,
        .help = "The share of the run in which it falls",
        .min = 0,
        .max = 1},
       {.name = "decay",
        .type = text,
        .fallback = "cosine",
        .help = "The shape of the fall",
        .words = {"cosine", "linear", "1-sqrt"}}});
}
