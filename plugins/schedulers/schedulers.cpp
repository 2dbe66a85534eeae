#include <gesso/plugin.h>
#include <gesso/scheduler.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace {

using namespace gesso;

/// A straight climb from 0 to the peak, and then a curve from the peak towards the final rate.
class WarmupThen final : public Scheduler {
 public:
  /// From the share of the updates after warm-up that are done, to the share of the fall that is still to come.
  using Curve = double (*)(double);

  WarmupThen(std::string summary, Curve curve) : summary_(std::move(summary)), curve_(curve) {}

  std::string summary() const override { return summary_; }

  double rate(const Schedule& s, const Options& /*options*/) const override {
    if (s.done < s.warmup) return s.peak * share(s.done, s.warmup);
    return std::lerp(s.final, s.peak, curve_(share(s.done - s.warmup, s.total - s.warmup)));
  }

 private:
  static double share(int64_t part, int64_t whole) {
    return std::min(1.0, static_cast<double>(part) / static_cast<double>(std::max<int64_t>(1, whole)));
  }

  std::string summary_;
  Curve curve_;
};

}  // namespace

GESSO_PLUGIN("schedulers", GESSO_VERSION, "scheduler:constant scheduler:linear scheduler:cosine") {
  registry.add("constant", std::make_unique<WarmupThen>("Stays at the rate", [](double) { return 1.0; }));
  registry.add("linear",
               std::make_unique<WarmupThen>("Falls in a straight line", [](double done) { return 1 - done; }));
  registry.add("cosine", std::make_unique<WarmupThen>("Falls along half a cosine", [](double done) {
                 return (1 + std::cos(std::numbers::pi * done)) / 2;
               }));
}
