// OneTrainer's rates, schedule, noise and loss.

#include <cmath>

#include "import/onetrainer.h"
#include "import/tasks.h"

namespace gesso::import::onetrainer {
namespace {

double accumulation(const Settings& args) { return std::max(1.0, args["gradient_accumulation_steps"].number()); }

double rate_scale(const Import& out, const Settings& args) {
  const Setting scaler = args["learning_rate_scaler"];
  const bool global = matches("global_*", scaler.word()) && args["multi_gpu"].flag();
  const Json ranks = out.value("distributed.nproc");
  if (global && ranks.is_null()) scaler.unsupported("multiply the rates by the root of the number of GPUs");
  return std::sqrt((matches("*batch *both", scaler.word()) ? args["batch_size"].number() : 1) *
                   (matches("*accumulation *both", scaler.word()) ? accumulation(args) : 1) *
                   (global && ranks.is_number() ? ranks.get<double>() : 1));
}

/// A saved config holds the options of every optimizer, and each reads only its own.
void dismiss_other_options(const Import& out, const Settings& args, const Keys& options) {
  const std::string name = args["optimizer.optimizer"].word();
  const Json& known = out.rules()["optimizers"];
  const Json& rule = *std::ranges::find_if(known, [&](const Json& one) { return matches(one["for"], name); });
  for (const Setting& option : options.own()) {
    if (rule.contains("reads") && !matches(rule["reads"].get<std::string>() + " __version", option.key().name))
      option.not_needed("this optimizer does not read it");
  }
}

/// Muon's table for its Adam holds the options of every optimizer too.
Keys with_adam_options(const Keys& options) {
  const Setting table = options["muon_adam_config"];
  if (table.key().fate != Fate::open || !table.key().value.is_object()) return options;
  Import::credit("optimizer", table);
  Json read = Json::object();
  for (const std::string name : {"beta1", "beta2", "eps", "weight_decay"}) {
    if (const Json value = table.key().value.value(name, Json()); !value.is_null())
      read["muon_adam_config." + name] = value;
  }
  return options.with(table.key().scope, read);
}

void import_schedule(Import& out, const Settings& args) {
  const Setting name = args["learning_rate_scheduler"];
  const Setting cycles = args["learning_rate_cycles"];
  const Setting warmup = args["learning_rate_warmup_steps"];
  const bool schedule_free = matches("*schedule_free*", args["optimizer.optimizer"].word());
  if (schedule_free) {
    out.set("scheduler.name", "constant", name);
  } else if (matches("cosine_with_*", name.word())) {
    out.set("scheduler.name", "cosine_with_restarts", name);
    out.set("scheduler.cycles", std::max(1LL, std::llround(cycles.number())), cycles);
    if (out.value("scheduler.cycles") != cycles.number()) cycles.unsupported("Gesso runs a whole number of cycles");
    if (!matches("*hard*", name.word()))
      name.unsupported("the rate jumps back up after each cycle, where OneTrainer's climbs smoothly");
  } else {
    copy_schedule(out, name);
  }
  if (name.word() == "adafactor" && !schedule_free) {
    warmup.not_needed("OneTrainer has no warm-up under this schedule");
  } else if (warmup.number() > 1) {
    const double updates = std::min(warmup.number(), 1e15) / (schedule_free ? 1 : accumulation(args));
    out.set("scheduler.warmup_steps", static_cast<int64_t>(updates), warmup,
            schedule_free ? "" : "OneTrainer counts batches");
  } else {
    warmup.number() > 0 ? out.copy("scheduler.warmup_share", warmup) : warmup.not_needed("off");
  }
  const Setting floor = args["learning_rate_min_factor"];
  if (out.value("scheduler.name") == "constant") return floor.not_needed("the rate does not fall");
  if (const Json rate = out.value("optimizer.lr"); floor.is_on() && rate.is_number() && rate != 0)
    out.set("scheduler.final_lr", floor.number() * rate.get<double>(), floor);
}

void import_timesteps(Import& out, const Settings& args) {
  const Setting distribution = args["timestep_distribution"];
  const bool normal = distribution.word() == "logit_normal";
  out.set("objective.timesteps", normal ? "logit_normal" : "uniform", distribution);
  if (!matches("uniform logit_normal", distribution.word())) {
    (distribution.stated() ? distribution : args["noising_weight"])
        .unsupported("Gesso has uniform and logit-normal timesteps, and draws uniformly");
  }
  if (normal) {
    out.copy("objective.logit_mean", args["noising_bias"]);
    out.set("objective.logit_std", args["noising_weight"].number() + 1, args["noising_weight"]);
  }
  const Setting dynamic = args["dynamic_timestep_shifting"];
  dynamic.flag() && out.model().value("flows", true) ? copy_dynamic_shift(out, dynamic)
                                                     : out.copy("objective.shift", args["timestep_shift"]);
  const Setting least = args["min_noising_strength"], most = args["max_noising_strength"];
  out.set("objective.timestep_range", {least.number(), most.number()}, most);
  Import::credit("objective.timestep_range", least);
  if (out.value("objective.shift") != 1 && (least.is_on() || most.number() != 1)) {
    (least.is_on() ? least : most)
        .unsupported("OneTrainer shifts the range's ends with the timesteps, and Gesso keeps them as they are given");
  }
}

void import_prediction(Import& out, const Settings& args) {
  const Setting rescale = args["rescale_noise_scheduler_to_zero_terminal_snr"];
  const Setting v = args["force_v_prediction"], epsilon = args["force_epsilon_prediction"];
  const std::string remark = args["training_method"].word() == "lora" ? "OneTrainer obeys it only in a fine-tune" : "";
  if (rescale.flag()) {
    out.set("model.zero_terminal_snr", true, rescale);
    out.set("model.prediction", "v", rescale);
    if (v.flag()) Import::credit("model.prediction", v);
  } else if (v.flag() || epsilon.flag()) {
    out.set("model.prediction", v.flag() ? "v" : "epsilon", v.flag() ? v : epsilon, remark);
  }
  if (epsilon.flag()) epsilon.not_needed("v-prediction is asked for too, and wins in OneTrainer");
}

void import_loss(Import& out, const Settings& args) {
  if (const Setting weighting = args["loss_weight_fn"]; weighting.word() == "min_snr_gamma") {
    const Setting gamma = args["loss_weight_strength"];
    if (out.model().value("flows", true)) {
      (weighting.stated() ? weighting : gamma)
          .unsupported("OneTrainer has no min-SNR for this model, so it is left off");
    } else {
      out.copy("objective.min_snr", gamma);
      if (weighting.stated()) Import::credit("objective.min_snr", weighting);
    }
  }
  if (!args["mse_strength"].is_on() && args["mae_strength"].number() == 1)
    out.set("objective.loss", "l1", args["mae_strength"]);
  if (const Setting share = args["unmasked_probability"];
      out.model().contains("inpaints") && args["masked_training"].flag() && share.is_on())
    share.unsupported("Gesso gives an image its mask at every use");
  if (!args["masked_training"].flag()) return args.dismiss("*masked_*", "masked_training is off");
  out.copy("objective.unmasked_weight", args["unmasked_weight"]);
}

}  // namespace

void import_rates(Import& out, Settings& args, const Rates& rates) {
  // With embeddings alone, their rate is the optimizer's.
  const std::optional<Setting> main = rates.denoiser || rates.encoders ? rates.denoiser : rates.embeddings;
  const Setting rate = main ? *main : rates.encoders.value_or(args["learning_rate"]);
  args["learning_rate"].not_needed("every part has a rate of its own");
  out.set_optimizer(args["optimizer.optimizer"], rate, [&](const Keys& defaults) {
    Keys options = args.with_options(defaults);
    dismiss_other_options(out, args, options);
    return out.value("optimizer.name") == "muon" ? with_adam_options(options) : options;
  });
  const Setting trained = args[out.model()["denoiser"].get<std::string>() + ".train"];
  if (out.value("optimizer.lr").is_null()) {
    if (!main) {
      fail("It trains only text encoders, with relative_step. Gesso holds a denoiser still by a rate of 0, and ",
           "relative_step takes no rates. Turn that off.");
    }
    args.dismiss("*?learning_rate learning_rate_scaler", "with relative_step the optimizer sets its own rate");
  } else {
    const double scale = rate_scale(out, args);
    if (!main) std::erase(rate.key().targets, "optimizer.lr");
    main ? out.set("optimizer.lr", scale * rate.number(), rate) : out.set("optimizer.lr", 0.0, trained);
    if (rates.encoders) out.set("optimizer.text_encoder_lr", scale * rates.encoders->number(), *rates.encoders);
    if (rates.embeddings && (rates.denoiser || rates.encoders))
      set_embedding_rates(out, scale * rates.embeddings->number(), *rates.embeddings);
    if (const Setting scaler = args["learning_rate_scaler"]; scaler.is_on())
      Import::credit(main ? "optimizer.lr" : "optimizer.text_encoder_lr", scaler);
  }
  import_schedule(out, args);
}

void import_objective(Import& out, const Settings& args) {
  import_timesteps(out, args);
  if (!out.model().value("flows", true)) import_prediction(out, args);
  out.copy_if_on("objective.noise_offset", args["offset_noise_weight"]);
  if (!args["offset_noise_weight"].is_on()) args.dismiss("generalized_offset_noise", "there is no offset noise");
  import_loss(out, args);
}

}  // namespace gesso::import::onetrainer
