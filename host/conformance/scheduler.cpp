#include <gesso/scheduler.h>

#include "config/components.h"
#include "conformance/checks.h"

namespace gesso::conformance {
namespace {

/// Every step of some runs, the odd ones among them.
std::vector<Schedule> schedules() {
  std::vector<Schedule> all;
  for (const auto& [total, warmup] : {std::pair(1, 0), {1, 1}, {2, 0}, {7, 7}, {7, 20}, {100, 0}, {100, 10}}) {
    for (const auto& [peak, final] : {std::pair(1e-4, 0.0), {1.0, 0.1}, {0.0, 0.0}}) {
      for (int64_t done = 0; done <= total; ++done) all.push_back({done, total, warmup, peak, final});
    }
  }
  return all;
}

std::string place(const Schedule& at) {
  return concat("after ", at.done, " of ", at.total, " steps, with a warm-up of ", at.warmup, " to ", at.peak);
}

}  // namespace

void check_scheduler(Suite& suite, const std::string& name) {
  const auto& scheduler = dynamic_cast<const Scheduler&>(suite.catalog().get(kind::scheduler, name));
  const auto rate = [&, options = default_options(scheduler)](const Schedule& at) {
    return scheduler.rate(at, options);
  };
  const std::vector<Schedule> all = schedules();

  suite.check("rates are finite and not negative", [&] {
    for (const Schedule& at : all) {
      if (!std::isfinite(rate(at)) || rate(at) < 0) fail("The rate is ", rate(at), " ", place(at), ".");
    }
  });
  suite.check("a rate depends on its arguments alone", [&] {
    std::vector<double> rates;
    std::ranges::transform(all, std::back_inserter(rates), rate);
    for (size_t i = all.size(); i-- > 0;) {
      if (!std::isnan(rates[i]) && rate(all[i]) != rates[i]) fail("There are two rates ", place(all[i]), ".");
    }
  });
  suite.check("it warms up", [&] {
    const auto after = [&](int64_t done) { return rate({.done = done, .total = 100, .warmup = 10, .peak = 1}); };
    const bool rises = after(0) < after(5) && after(5) < after(10);
    if (!rises) fail("Over a warm-up of 10 steps the rate goes ", after(0), ", ", after(5), ", ", after(10), ".");
  });
}

}  // namespace gesso::conformance
