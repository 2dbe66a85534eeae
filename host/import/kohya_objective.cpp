// kohya's timesteps, noise and loss.

#include "import/kohya.h"

namespace gesso::import {
namespace {

void import_flow_timesteps(Import& out, const Keys& args) {
  const Setting sampling = kohya_argument(out, args, "timestep_sampling");
  const Setting shift = kohya_argument(out, args, out.model()["shift"]);
  const std::string kind = kohya_reads(out, "timestep_sampling") ? sampling.word() : "sigma";
  if (kind == "sigma") {
    const Setting scheme = args["weighting_scheme"];
    const bool normal = scheme.word() == "logit_normal";
    out.set("objective.timesteps", normal ? "logit_normal" : "uniform", scheme);
    if (!matches("logit_normal uniform none", scheme.word()))
      scheme.unsupported("Gesso draws uniformly, and weighs all timesteps alike");
    if (normal) {
      out.set("objective.logit_mean", out.model().value("mean_sign", 1) * args["logit_mean"].number() + 0.0,
              args["logit_mean"]);
      out.copy("objective.logit_std", args["logit_std"]);
    }
    if (sampling.word() == "sigma") Import::credit("objective.timesteps", sampling);
  } else {
    out.set("objective.timesteps", kind == "uniform" ? "uniform" : "logit_normal", sampling);
    const bool weighs =
        !kohya_reads(out, "model_prediction_type") || args["model_prediction_type"].word() == "sigma_scaled";
    if (const Setting scheme = args["weighting_scheme"]; weighs && matches("sigma_sqrt cosmap", scheme.word()))
      scheme.unsupported("Gesso weighs all timesteps alike");
    if (kind != "uniform") out.copy("objective.logit_std", kohya_argument(out, args, "sigmoid_scale"));
    if (!matches("uniform sigmoid shift *_shift", kind))
      sampling.unsupported("Gesso draws the sigmoid of a normal in its place");
  }
  if (matches("sigma shift", kind)) return out.copy("objective.shift", shift);
  out.set("objective.shift", matches("*_shift", kind) ? Json("resolution") : Json(1.0), sampling);
  shift.not_needed("this timestep_sampling does not read it");
}

void import_noise(Import& out, const Keys& args, bool from_gui) {
  const std::string type = from_gui ? args["noise_offset_type"].word() : "";
  if (!type.empty() && !matches("original multires", type)) args["noise_offset_type"].reject("Original or Multires");
  const std::string why = "noise_offset_type turns it off";
  if (type == "multires") {
    args.dismiss("noise_offset* adaptive_noise_scale", why);
  } else if (args["noise_offset"].is_on()) {
    out.copy("objective.noise_offset", args["noise_offset"]);
    out.copy_if_on("objective.adaptive_noise_scale", args["adaptive_noise_scale"]);
  } else {
    args.dismiss("noise_offset_random_strength adaptive_noise_scale", "there is no noise_offset");
  }
  if (type == "original") {
    args.dismiss("multires_noise_iterations", why);
  } else if (args["multires_noise_iterations"].is_on()) {
    out.copy("objective.pyramid_levels", args["multires_noise_iterations"]);
    out.copy("objective.pyramid_discount", args["multires_noise_discount"]);
  }
}

/// What is not stated is left to the model's files. The plan checks what is stated against them.
void import_prediction(Import& out, const Keys& args) {
  const Setting velocity = args["v_parameterization"];
  const Setting terminal = args["zero_terminal_snr"];
  if (velocity.stated()) out.set("model.prediction", velocity.flag() ? "v" : "epsilon", velocity);
  if (terminal.stated()) out.set("model.zero_terminal_snr", terminal.flag(), terminal);
  if (terminal.flag() && !velocity.flag())
    out.point_out("zero_terminal_snr is on without v_parameterization, but is only for models that predict v");
}

}  // namespace

void import_kohya_objective(Import& out, const KohyaJob& job) {
  const Keys& args = job.args;
  const auto is_read = [&](const char* key) { return kohya_reads(out, key); };
  if (out.model().contains("shift")) import_flow_timesteps(out, args);
  if (is_read("v_parameterization")) import_prediction(out, args);
  if (is_read("noise_offset")) import_noise(out, args, job.from_gui);
  if (is_read("min_snr_gamma")) out.copy_if_on("objective.min_snr", args["min_snr_gamma"]);
  if (is_read("guidance_scale")) out.copy("objective.guidance", args["guidance_scale"]);
  if (const Setting prediction = args["model_prediction_type"]; is_read("model_prediction_type")) {
    prediction.word() == "raw" ? prediction.not_needed("Gesso always predicts the flow")
                               : prediction.unsupported("Gesso predicts the flow, as raw does");
  }
  if (const Setting most = args["max_timestep"];
      is_read("max_timestep") && (most.is_on() || args["min_timestep"].is_on())) {
    out.set("objective.timestep_range",
            {args["min_timestep"].number() / 1000, most.is_on() ? most.number() / 1000 : 1.0}, most);
    Import::credit("objective.timestep_range", args["min_timestep"]);
  }
  out.copy("objective.prior_weight", args["prior_loss_weight"]);
  out.copy("objective.loss", args["loss_type"]);
  if (!matches("huber smooth_l1", args["loss_type"].word()))
    return args.dismiss("huber_*", "this loss_type does not read it");
  out.copy("objective.huber_c", args["huber_c"]);
  out.copy("objective.huber_schedule", args["huber_schedule"]);
}

}  // namespace gesso::import
