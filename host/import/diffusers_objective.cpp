// The timesteps, noise and loss of diffusers' scripts.

#include "import/diffusers.h"

namespace gesso::import {
namespace {

void import_flow(Import& out, const Keys& args) {
  const Setting scheme = args["weighting_scheme"];
  if (!matches("none logit_normal mode sigma_sqrt cosmap", scheme.word()))
    scheme.reject("none, logit_normal, mode, sigma_sqrt or cosmap");
  const bool normal = scheme.word() == "logit_normal";
  out.set("objective.timesteps", normal ? "logit_normal" : "uniform", scheme);
  out.set("objective.shift", out.model()["shift"], scheme);
  if (normal) {
    // The draw picks from a list that starts at noise.
    out.set("objective.logit_mean", 0.0 - args["logit_mean"].number(), args["logit_mean"]);
    out.copy("objective.logit_std", args["logit_std"]);
  }
  if (scheme.word() == "mode") scheme.unsupported("Gesso draws uniformly in its place");

  // The error in the clean latent is sigma times that in the flow, and sigma_sqrt divides by as much.
  const Setting clean = args["precondition_outputs"];
  if (clean.is_on() && scheme.word() == "sigma_sqrt")
    return clean.not_needed("with sigma_sqrt it comes to the plain loss on the flow");
  if (matches("sigma_sqrt cosmap", scheme.word())) scheme.unsupported("Gesso weighs all timesteps alike");
  if (clean.is_on())
    clean.unsupported(
        "Gesso takes the loss on the flow, as 0 does; the script weighs it by the square of the noise level");
}

void import_prediction(Import& out, const Setting& type) {
  if (!type.has_value()) return;
  if (out.model().contains("shift")) type.reject("left out, since this model predicts a flow");
  if (!matches("epsilon v_prediction", type.word())) type.reject("epsilon or v_prediction, which Gesso trains");
  out.set("model.prediction", type.word() == "epsilon" ? "epsilon" : "v", type);
}

void import_lcm(Import& out, const Keys& args) {
  out.set("objective.cfg_range", {args["w_min"].number() + 1, args["w_max"].number() + 1}, args["w_min"],
          "the usual CFG scale is one more");
  Import::credit("objective.cfg_range", args["w_max"]);
  out.copy("objective.ddim_steps", args["num_ddim_timesteps"]);
  out.copy("objective.loss", args["loss_type"]);
  args["loss_type"].word() == "huber" ? out.copy("objective.huber_c", args["huber_c"])
                                      : args.dismiss("huber_c", "the loss is l2");
}

void import_preferences(Import& out, const Keys& args) {
  const Setting beta = args["beta_dpo beta_orpo"];
  const bool doubles = out.model().value("whole_beta", false);
  out.set("objective.beta", beta.number() * (doubles ? 2 : 1), beta,
          doubles ? "doubled, since Gesso's formula has half of beta, and this script's all of it" : "");
  const Setting loss = args["loss_type"];
  if (loss.has_value() && loss.word() != "sigmoid") loss.reject("sigmoid, which is Gesso's only loss for DPO");
  loss.not_needed("that is Gesso's");
}

}  // namespace

void import_diffusers_objective(Import& out, const Keys& args) {
  if (const Json name = out.value("objective.name"); !name.is_null())
    return name == "lcm" ? import_lcm(out, args) : import_preferences(out, args);
  if (out.model().contains("shift")) import_flow(out, args);
  import_prediction(out, args["prediction_type"]);
  if (!matches(out.model().value("ignores", ""), "guidance_scale"))
    out.copy("objective.guidance", args["guidance_scale"]);
  out.copy_if_on("objective.min_snr", args["snr_gamma"]);
  out.copy_if_on("objective.noise_offset", args["noise_offset"]);
  if (const Setting offset = args["offset_noise"]; offset.flag())
    out.set("objective.noise_offset", out.rules()["offset_noise"], offset);
  if (!args["timestep_bias_strategy"].is_on() || args["timestep_bias_multiplier"].number() == 1)
    args.dismiss("timestep_bias_*", "no timestep is favoured without a strategy and a multiplier");
  out.copy("objective.loss", args["loss_type"]);
  if (!matches("huber smooth_l1", args["loss_type"].word())) return args.dismiss("huber_*", "the loss is l2");
  for (const std::string name : {"huber_c", "huber_schedule"}) out.copy("objective." + name, args[name]);
}

}  // namespace gesso::import
