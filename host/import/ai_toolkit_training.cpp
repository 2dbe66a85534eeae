// ai-toolkit's train table: length, rates, timesteps and loss.

#include "import/ai_toolkit.h"
#include "import/tasks.h"
#include "util/text.h"

namespace gesso::import {
namespace {

void import_run(Import& out, const Keys& args) {
  const Setting steps = args["train.steps"];
  const Setting passes = args["train.gradient_accumulation_steps"];
  const Setting accumulation = args["train.gradient_accumulation"];
  if (steps.integer() < 1) steps.reject("a count of at least 1");
  if (passes.integer() != 1 && accumulation.integer() > 1)
    fail("gradient_accumulation and gradient_accumulation_steps are both set, which ai-toolkit refuses too. Keep one.");
  const bool counts_passes = passes.integer() > 1;
  out.set("train.steps", ai_toolkit_updates(args, steps), steps,
          counts_passes ? "with gradient_accumulation_steps it counts micro-batches, not optimizer steps" : "");
  out.copy("train.accumulation", counts_passes ? passes : accumulation);
  Import::credit("train.accumulation", counts_passes ? accumulation : passes);
  if (passes.integer() < 0) passes.unsupported("Gesso cannot gather a whole epoch into one step");
  out.copy("train.batch_size", args["train.batch_size"]);
  out.copy("train.seed", args["training_seed"]);
  copy_float_type(out, "train.precision", args["train.dtype"]);
  const Setting norm = args["train.max_grad_norm"];
  args["train.optimizer"].text() == "adafactor"
      ? out.set("train.max_grad_norm", 0, norm, "ai-toolkit does not clip for Adafactor")
      : out.copy("train.max_grad_norm", norm);
  const Setting ema = args["train.ema_config.use_ema"];
  if (!ema.flag()) return args.dismiss("train.ema_config.*", "the moving average is off");
  out.copy("train.ema.decay", args["train.ema_config.ema_decay"]);
  Import::credit("train.ema.decay", ema);
  ema.settle(Fate::carried, "ai-toolkit saves the average alone; Gesso's decay starts low, and it is the -ema export");
}

void import_rates(Import& out, const Keys& args, const Json& params) {
  const Setting name = args["train.optimizer"];
  const Setting rate = args["train.lr"];
  out.set_optimizer(name, rate, [&](const Keys& defaults) {
    const Keys given = defaults.with("train.optimizer_params.", params);
    if (matches("adam adam8bit", name.word()) && given["weight_decay"].is_on())
      given["weight_decay"].unsupported("Gesso decouples the decay, as AdamW does");
    if (matches("adam*", name.word()) && given["decouple"].has_value() && !given["decouple"].flag())
      given["decouple"].unsupported("Gesso decouples the decay, as AdamW does");
    return given;
  });
  if (out.value("optimizer.name") == "prodigy" && rate.number() < 0.1)
    out.set("optimizer.lr", 1.0, rate, "for this optimizer ai-toolkit takes 1 in place of a rate below 0.1");

  const Json common = out.value("optimizer.lr");
  const bool trains_encoders = out.value("adapter.text_encoders") == true;
  const auto copy_own_rate = [&](const char* key, const Setting& own) {
    if (own.has_value() && own.number() == rate.number()) return own.not_needed("it is the same as train.lr");
    if (!own.has_value()) return;
    if (common != rate.number()) return own.not_needed("the optimizer sets its own rate");
    out.set(key, own.number(), own, "ai-toolkit trains at train.lr whatever this says, and Gesso follows it");
  };
  const Setting words = args["train.embedding_lr"].has_value() ? args["train.embedding_lr"] : rate;
  if (common == rate.number() && (words.number() != rate.number() || trains_encoders))
    set_embedding_rates(out, words.number(), words);
  if (out.value("adapter.name") == "frozen") return;
  const Setting denoiser = args["train.train_unet"];
  if (!denoiser.flag() && !trains_encoders)
    fail("train.train_unet is off, and no text encoder is trained. Turn it on.");
  if (trains_encoders && !common.is_null()) out.set("optimizer.text_encoder_lr", common, rate);
  if (trains_encoders) copy_own_rate("optimizer.text_encoder_lr", args["train.text_encoder_lr"]);
  if (denoiser.flag()) copy_own_rate("optimizer.lr", args["train.unet_lr"]);
  denoiser.flag() ? Import::credit("optimizer.lr", denoiser) : out.set("optimizer.lr", 0.0, denoiser);
  if (!denoiser.flag() && common.is_null()) fail("Gesso cannot leave the denoiser alone under relative_step.");
}

/// These are PyTorch's schedules, and each lasts the whole run.
void import_schedule(Import& out, const Keys& args) {
  const Setting name = args["train.lr_scheduler"];
  const auto option = [&](const std::string& key) { return args["train.lr_scheduler_params." + key]; };
  copy_schedule(out, name);
  if (matches("cosine cosine_with_restarts", name.word())) {
    out.set("scheduler.name", "cosine", name, name.word() == "cosine" ? "" : "ai-toolkit's one cycle is the whole run");
    out.copy_if_on("scheduler.final_lr", option("eta_min"));
  } else if (name.word() == "constant_with_warmup") {
    const Setting steps = option("num_warmup_steps");
    out.set("scheduler.warmup_steps", steps.is_on() ? ai_toolkit_updates(args, steps) : 0, steps);
  } else if (name.word() == "linear") {
    const Setting start = option("start_factor");
    const Setting end = option("end_factor");
    const Json rate = out.value("optimizer.lr");
    if (start.number() > end.number() && rate.is_number()) {
      out.set("scheduler.final_lr", rate.get<double>() * end.number(), end);
      start.number() == 1 ? Import::credit("scheduler.name", start)
                          : start.unsupported("Gesso starts at the full rate");
      return;
    }
    out.set("scheduler.name", "constant", name);
    name.unsupported("there it climbs from start_factor, a third by default, to end_factor; Gesso keeps the full rate");
  }
}

void import_flow_timesteps(Import& out, const Keys& args) {
  const Setting type = args["train.timestep_type"];
  const Setting weighs =
      args[args["train.linear_timesteps"].flag() ? "train.linear_timesteps" : "train.linear_timesteps2"];
  const bool shifts = matches("shift *_shift next_sample", type.word()) && !weighs.flag();
  const bool normal = matches("sigmoid lognorm_blend", type.word()) && !weighs.flag();
  out.set("objective.timesteps", normal ? "logit_normal" : "uniform", weighs.flag() ? weighs : type);
  out.set("objective.shift", shifts ? out.model()["shift"] : Json(1.0), type);
  if (shifts && out.model().contains("shift_differs")) type.unsupported(out.model()["shift_differs"]);
  if (weighs.flag() || type.word() == "weighted")
    (weighs.flag() ? weighs : type).unsupported("Gesso draws uniformly too, but weighs all timesteps alike");
  if (!matches("sigmoid linear shift *_shift", type.word()))
    type.unsupported(normal ? "Gesso draws the sigmoid of a normal in its place" : "Gesso draws from all timesteps");
  const Setting scheduler = args["train.noise_scheduler"];
  scheduler.word() == "flowmatch" ? scheduler.not_needed("this model always predicts a flow")
                                  : scheduler.unsupported("Gesso trains this model as flowmatch does");
  if (out.model().value("guided", false)) out.copy("objective.guidance", args["train.cfg_scale"]);
}

void import_timesteps(Import& out, const Keys& args) {
  if (out.model().value("flows", true)) {
    import_flow_timesteps(out, args);
  } else {
    const Setting scheduler = args["train.noise_scheduler"];
    out.set("objective.timesteps", "uniform", scheduler);
    if (!matches("ddpm ddim", scheduler.word())) scheduler.unsupported("Gesso adds noise as ddpm does");
  }
  // They are places in a list that starts at noise.
  const Setting first = args["train.min_denoising_steps"];
  const Setting last = args["train.max_denoising_steps"];
  const int64_t skipped = std::max<int64_t>(first.integer(), 0);
  const int64_t end = last.integer() >= 999 ? 1000 : last.integer();
  if (skipped == 0 && end == 1000) return args.dismiss("train.m??_denoising_steps", "all timesteps are drawn");
  const Setting& bound = skipped > 0 ? first : last;
  const auto level = [](int64_t place) { return (1000 - static_cast<double>(place)) / 1000; };
  out.set("objective.timestep_range", {level(end), level(skipped)}, bound, "ai-toolkit counts them from all noise");
  Import::credit("objective.timestep_range", skipped > 0 ? last : first);
  if (out.value("objective.timesteps") != "uniform" ||
      (out.model().contains("shift") && out.value("objective.shift") != 1))
    bound.unsupported("Gesso scales the draws into this range, where ai-toolkit drops that share of them");
}

void import_loss(Import& out, const Keys& args) {
  const Setting type = args["train.loss_type"];
  out.set("objective.loss", type.word() == "mae" ? "l1" : "l2", type);
  if (type.word() == "pseudo_huber") {
    out.set("objective.loss", "smooth_l1", type, "Gesso's has twice the size");
    out.set("objective.huber_c", 0.01, type);
  }
  if (!matches("mse mae pseudo_huber", type.word())) type.unsupported("Gesso has no such loss, and uses l2");
  if (out.model().value("flows", true)) return;
  const Setting gamma = args["train.min_snr_gamma"];
  out.copy_if_on("objective.min_snr", gamma);
  if (gamma.is_on() && out.value("model.prediction") == "v")
    gamma.unsupported("Gesso divides by SNR + 1 for v-prediction, where ai-toolkit divides by SNR");
}

void import_slider(Import& out, const Keys& args) {
  out.set("objective.name", "slider", args["type"]);
  for (const auto& [option, name] : out.rules()["objective"].items()) out.copy("objective." + option, args[name]);
  for (const char* end : {"positive", "negative"}) {
    const Setting prompt = args[out.rules()["objective"][end]];
    if (!prompt.has_value()) out.set(concat("objective.", end), "", prompt);
  }
  args.dismiss("train.loss_type train.min_snr_gamma", "a slider has its own loss");
}

}  // namespace

int64_t ai_toolkit_updates(const Keys& args, const Setting& steps) {
  const int64_t count = steps.is_on() ? steps.integer() : args["train.steps"].integer();
  return std::max<int64_t>(1, count / std::max<int64_t>(1, args["train.gradient_accumulation_steps"].integer()));
}

void import_ai_toolkit_training(Import& out, const Keys& args, const Json& optimizer_params) {
  import_run(out, args);
  import_rates(out, args, optimizer_params);
  import_schedule(out, args);
  import_timesteps(out, args);
  args["type"].word() == "concept_slider" ? import_slider(out, args) : import_loss(out, args);
  out.copy_if_on("objective.noise_offset", args["train.noise_offset"]);
  if (args["train.reg_weight"].stated()) out.copy("objective.prior_weight", args["train.reg_weight"]);
}

}  // namespace gesso::import
