// musubi-tuner's timesteps and their weights.

#include "import/musubi.h"

namespace gesso::import {
namespace {

/// `scale` takes the script's normal draw to the logit of the noise level.
void copy_normal(Import& out, const Keys& args, double scale) {
  out.set("objective.logit_mean", 0.0 + scale * args["logit_mean"].number(), args["logit_mean"]);
  out.set("objective.logit_std", -scale * args["logit_std"].number(), args["logit_std"]);
}

void import_range(Import& out, const Keys& args, bool by_index) {
  const Setting least = args["min_timestep"];
  const Setting most = args["max_timestep"];
  if (!least.stated() && !most.stated())
    return args["preserve_distribution_shape"].not_needed("the timesteps have their whole range");
  out.set("objective.timestep_range", {least.number() / 1000, most.number() / 1000}, most.stated() ? most : least,
          by_index ? "with sigma the script counts from the noisy end, and Gesso follows the setting" : "");
  for (const Setting& end : {least, most}) Import::credit("objective.timestep_range", end);
}

}  // namespace

void import_musubi_timesteps(Import& out, const Keys& args) {
  const Setting sampling = args["timestep_sampling"];
  const Setting scheme = args["weighting_scheme"];
  const std::string kind = sampling.word();
  const bool uniform = kind == "uniform" || (kind == "sigma" && scheme.word() != "logit_normal");
  const bool by_size = !matches("sigma uniform sigmoid shift logsnr", kind);
  out.set("objective.timesteps", uniform ? "uniform" : "logit_normal", sampling);
  if (kind == "shift") {
    out.copy("objective.shift", args["discrete_flow_shift"]);
  } else if (!by_size || kind == out.model().value("resolution_shift", "")) {
    out.set("objective.shift", by_size ? Json("resolution") : Json(1.0), sampling);
  } else {
    const std::string own = out.model()["own_shift"];
    copy_dynamic_shift(out, sampling);
    if (kind != own) sampling.unsupported(concat("Gesso draws as ", own, " does"));
  }

  if (kind == "sigma") Import::credit("objective.timesteps", scheme);
  if (kind == "sigma" && scheme.word() == "mode") scheme.unsupported("Gesso draws uniformly in its place");
  matches("none logit_normal mode", scheme.word()) ? scheme.not_needed("it weighs all timesteps alike")
                                                   : scheme.unsupported("Gesso weighs all timesteps alike");
  if (kind == "logsnr" || (kind == "sigma" && !uniform)) {
    // The logit is minus half of a log SNR, and sigma's draw picks from a list that starts at noise.
    copy_normal(out, args, kind == "logsnr" ? -0.5 : -1.0);
  } else if (!uniform) {
    out.copy("objective.logit_std", args["sigmoid_scale"]);
  }
  import_range(out, args, kind == "sigma");
  if (matches(out.model()["ignores"], "guidance_scale")) return;
  out.set("objective.guidance", 1.0, args["guidance_scale"], "the script gives this model 1, whatever the setting");
}

}  // namespace gesso::import
