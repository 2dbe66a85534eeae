#include "train/update.h"

#include <gesso/log.h>

#include "report/progress.h"
#include "train/objective.h"
#include "util/text.h"

namespace gesso {
namespace {

constexpr int64_t longest_streak = 3;
constexpr int64_t updates_before_doubling = 2000;

struct Gradients {
  double loss = 0, norm = 0;
  double scale = 1;  ///< what they have been multiplied by

  bool finite() const { return std::isfinite(loss) && std::isfinite(norm); }
};

/// In fp16, an update whose gradients overflow is repeated at a lower scale, so no picture is lost to the scaling.
Gradients find_gradients(const Plan& plan, const Model& model, const Encoded& encoded, Learner& learner, const Draws& draws, Counters& counters) {
  const auto pictures = static_cast<double>(draws.size());
  for (double scale = plan.type == at::kHalf ? counters.loss_scale : 1;; scale /= 2) {
    learner.updater().drop_gradients();
    Tensors losses;
    for (const Draws& pass : plan.order.passes(draws, plan.config.train.batch_size)) {
      losses.push_back(learner.accumulate(draw_batch(plan, model, encoded, pass), scale / pictures));
    }
    const Tensor both = at::stack({at::stack(losses).sum(), learner.updater().gradient_norm()}).cpu();
    const Gradients found{.loss = both[0].item<double>() / pictures, .norm = both[1].item<double>() / scale, .scale = scale};
    if (found.finite() && plan.type == at::kHalf) {
      counters.updates_at_scale = scale < counters.loss_scale ? 0 : (counters.updates_at_scale + 1);
      counters.loss_scale = scale;
      if (counters.updates_at_scale == updates_before_doubling) {
        counters.loss_scale *= 2;
        counters.updates_at_scale = 0;
      }
    }
    if (found.finite() || !std::isfinite(found.loss) || scale <= 1) return found;
  }
}

void skip(const Plan& plan, int64_t step, const Gradients& found, const std::vector<std::string>& pictures, Counters& counters) {
  const std::string what = concat("Step ", step, " gave a loss of ", found.loss, " and a gradient norm of ", found.norm, " (on ", join_some(pictures, 3), ")");
  if (counters.skipped_in_a_row + 1 >= longest_streak) {
    fail(what, ". That is ", longest_streak, " in a row that are not finite. Lower optimizer.lr, ",
         plan.type == at::kHalf ? "use another train.precision than fp16, " : "", "and check the model's weights.");
  }
  ++counters.skipped_in_a_row;
  log::warn(concat(what, ", so it is skipped (", ++counters.skipped, " so far)."));
}

}  // namespace

Json run_update(const Plan& plan, const Model& model, const Encoded& encoded, Learner& learner, int64_t step,
                Counters& counters, const std::function<void()>& about_to_step) {
  const Stopwatch watch;
  plan.device.restart_peak();
  const Draws draws = plan.order.update(step);
  std::vector<std::string> pictures;
  for (const Draw& draw : draws) pictures.push_back(plan.manifest.pictures[draw.picture].path);

  const Gradients found = find_gradients(plan, model, encoded, learner, draws, counters);
  const Rates rates{.denoiser = plan.rate(step), .text_encoders = plan.text_encoder_rate(step)};
  if (found.finite()) {
    about_to_step();
    const double most = plan.config.train.max_grad_norm;
    learner.updater().step((most > 0 ? std::min(1.0, most / (found.norm + 1e-6)) : 1) / found.scale, rates, counters);
    const bool own_rate = !plan.config.optimizer.component->traits(plan.config.optimizer.options).follows_rate;
    counters.moved |= found.norm > 0 && (own_rate || rates.denoiser > 0 || rates.text_encoders > 0);
    counters.skipped_in_a_row = 0;
  } else {
    learner.updater().drop_gradients();
    skip(plan, step, found, pictures, counters);
  }
  plan.device.synchronize();

  Json line{{"step", step}, {"epoch", plan.order.epoch(step)}, {"loss", found.loss}, {"lr", rates.denoiser}, {"grad_norm", found.norm},
            {"seconds", watch.seconds()}, {"peak_bytes", plan.device.peak_bytes()}, {"samples", pictures}};
  if (!found.finite()) line["skipped"] = true;
  if (plan.type == at::kHalf) line["loss_scale"] = found.scale;
  if (!counters.optimizer.empty()) line["optimizer"] = counters.optimizer;
  return line;
}

}  // namespace gesso
