#include "report/pace_recorder.h"

#include <bit>

namespace gesso {
namespace {

/// Which a pause of the machine does not move.
double median(std::vector<double> values) {
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace

// The first step also pays for the start. Steps with a new shape count only for lack of others.
void PaceRecorder::add(int64_t step, double seconds, bool typical) {
  constexpr int64_t enough = 4096;
  ++steps_;
  if (steps_ == 1 || steps_ > enough) return;
  const Draws draws = plan_.data.order.draws_of(step);
  double pixels = 0;
  for (const Draw& draw : draws) pixels += static_cast<double>(plan_.data.image(draw).pixels());
  const auto images = static_cast<double>(draws.size());
  (typical ? typical_ : others_).push_back(seconds / time_.step(images, pixels / images));

  if (!std::has_single_bit(static_cast<uint64_t>(steps_)) && step < plan_.schedule.steps) return;
  const double calculated = time_.mean_step();
  plan_.forecast.pace.save_with(
      {.calculated = calculated, .measured = calculated * median(typical_.empty() ? others_ : typical_)});
}

}  // namespace gesso
