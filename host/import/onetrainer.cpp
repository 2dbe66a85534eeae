// OneTrainer's config, in versions 10 and 11. They differ only in memory switches, which the planner replaces.

#include "import/onetrainer.h"

#include <cmath>

#include "import/reading.h"
#include "util/text.h"

namespace gesso::import {
namespace {

/// Null if there is none, or if it is by the clock.
Json interval(const Keys& args, const std::string& name, const std::string& target) {
  const Setting count = args[name];
  const Setting unit = args[name + "_unit"];
  if (!unit.is_on() || !count.is_on()) {
    args.dismiss(name + " " + name + "_unit", "off");
    return {};
  }
  if (!matches("step epoch always", unit.word())) {
    count.not_needed("its unit is unsupported");
    unit.unsupported("Gesso counts updates or epochs, and leaves " + target + " at its default");
    return {};
  }
  Import::credit(target, unit);
  return unit.word() == "epoch" ? Json(in_epochs(count)) : Json(unit.word() == "step" ? count.integer() : 1);
}

void copy_interval(Import& out, const std::string& key, const Keys& args, const std::string& name) {
  if (const Json every = interval(args, name, key); !every.is_null()) out.set(key, every, args[name]);
}

void import_lora(Import& out, const Keys& args) {
  const Setting type = args["peft_type"];
  const bool lokr = type.word() == "lokr";
  out.set("adapter.name", lokr ? "lokr" : (args["lora_decompose"].flag() ? "dora" : "lora"), args["training_method"]);
  Import::credit("adapter.name", type);
  if (!lokr && args["lora_decompose"].flag()) Import::credit("adapter.name", args["lora_decompose"]);
  if (!matches("lora lokr", type.word()))
    type.unsupported("Gesso has LoRA, DoRA and LoKr, and trains a LoRA in its place");
  out.copy("adapter.rank", args[lokr ? "lokr_dim" : "lora_rank"]);
  out.copy("adapter.alpha", args["lora_alpha"]);
  if (lokr && args["lokr_decompose_factor"].number() > 0) out.copy("adapter.factor", args["lokr_decompose_factor"]);
  if (!lokr) out.copy_if_on("adapter.dropout", args["dropout_probability"]);
  out.copy_path("adapter.init_from", args["lora_model_name"]);

  const Setting filter = args["layer_filter"];
  std::vector<std::string> targets = split(args["layer_filter_regex"].flag() ? "" : filter.text(), ",");
  for (std::string& target : targets) target = concat("*", target, "*");
  out.set("adapter.targets", targets.empty() ? std::vector<std::string>{"all"} : targets, filter, "linear layers only");
  if (args["layer_filter_regex"].flag())
    filter.unsupported("Gesso takes patterns with * and ?, so all layers are trained; set adapter.targets");
}

void import_model(Import& out, const Keys& args) {
  const std::string denoiser = out.model()["denoiser"];
  const Setting own_file = args[denoiser + ".model_name"];
  out.copy_path("model.path", args["base_model_name"]);
  if (own_file.has_value())
    own_file.unsupported("set model.path to that file, and model.vae and the encoders to their folders");
  out.copy_path("model.vae", args["vae.model_name"]);
  if (out.model().contains("tokens")) out.copy_if_on("model.max_tokens", args[out.model()["tokens"]]);
  if (out.model().value("guided", false)) out.copy("objective.guidance", args[denoiser + ".guidance_scale"]);
  const Setting trained = args[denoiser + ".train"];
  trained.flag() ? trained.not_needed("Gesso always trains the denoiser")
                 : trained.unsupported("Gesso always trains the denoiser");

  const Setting method = args["training_method"];
  const Setting stored = args[denoiser + ".weight_dtype"];
  if (!matches("lora fine_tune", method.word()))
    fail("Its training_method is ", method.text(), ", and Gesso trains adapters and whole denoisers only.");
  if (method.word() == "fine_tune") {
    out.set("adapter.name", "none", method);
    if (stored.word() == "bfloat_16" && args["train_dtype"].word() != "float_16")
      out.set("train.weights", "bf16", stored);
    return args.dismiss("lora_* peft_type dropout_probability", "all weights are trained");
  }
  import_lora(out, args);
  if (!matches("*_8 *w8a8* nfloat_4", stored.word())) return;
  const std::string format = stored.word() == "nfloat_4" ? "nf4" : (stored.word().starts_with("int") ? "int8" : "fp8");
  out.set("memory.quantize", format, stored);
  if (matches("*w8a8*", stored.word())) out.set("compile.matmul", format, stored);
}

/// Returns the rate of those that are trained.
std::optional<Setting> import_text_encoders(Import& out, const Keys& args) {
  std::optional<Setting> rate;
  const std::vector<std::string> trainable = split(out.model().value("trainable_encoders", ""), " ");
  for (const std::string& name : split(out.model()["encoders"].get<std::string>(), " ")) {
    const Setting trained = args[name + ".train"];
    if (!trained.flag()) {
      args.dismiss(concat(name, ".learning_rate ", name, ".stop_*"), "that encoder is not trained");
      if (rate && std::ranges::count(trainable, name) > 0)
        trained.unsupported("Gesso trains both CLIP encoders, or neither");
    } else if (std::ranges::count(trainable, name) == 0) {
      trained.unsupported("Gesso trains only CLIP encoders");
    } else {
      out.set("adapter.text_encoders", true, trained);
      const Setting own =
          args[name + ".learning_rate"].has_value() ? args[name + ".learning_rate"] : args["learning_rate"];
      if (rate && rate->number() != own.number())
        own.unsupported("Gesso has one rate for all text encoders, and takes the first");
      own.not_needed("the first encoder's rate is the same");
      if (!rate) rate = own;
      const Setting stop = args[name + ".stop_training_after"];
      const Setting unit = args[name + ".stop_training_after_unit"];
      if (stop.is_on() && unit.is_on() && (unit.word() != "epoch" || stop.number() < args["epochs"].number()))
        stop.unsupported("Gesso trains text encoders to the end");
    }
  }
  return rate;
}

void import_rates(Import& out, const Keys& args, const Json& optimizer) {
  const Setting own = args[out.model()["denoiser"].get<std::string>() + ".learning_rate"];
  const Setting rate = own.has_value() ? own : args["learning_rate"];
  args["learning_rate"].not_needed("every part has a rate of its own");
  out.set_optimizer(args["optimizer.optimizer"], rate,
                    [&](const Keys& defaults) { return defaults.with("optimizer.", optimizer); });
  const std::optional<Setting> encoder_rate = import_text_encoders(out, args);
  const Setting scaler = args["learning_rate_scaler"];
  const double accumulation = std::max(1.0, args["gradient_accumulation_steps"].number());
  const double scale = std::sqrt((matches("*batch *both", scaler.word()) ? args["batch_size"].number() : 1) *
                                 (matches("*accumulation *both", scaler.word()) ? accumulation : 1));
  if (out.value("optimizer.lr").is_number()) {
    out.set("optimizer.lr", scale * rate.number(), rate);
    if (encoder_rate) out.set("optimizer.text_encoder_lr", scale * encoder_rate->number(), *encoder_rate);
    if (scaler.is_on()) Import::credit("optimizer.lr", scaler);
  }

  const Setting name = args["learning_rate_scheduler"];
  copy_schedule(out, name);
  if (matches("*schedule_free*", args["optimizer.optimizer"].word())) {
    out.set("scheduler.name", "constant", name);
  } else if (matches("cosine_with_*", name.word())) {
    name.key().fate = Fate::open;
    out.set("scheduler.name", "cosine_with_restarts", name);
    out.set("scheduler.cycles", std::max(1LL, std::llround(args["learning_rate_cycles"].number())),
            args["learning_rate_cycles"]);
    if (!matches("*hard*", name.word()))
      name.unsupported("the rate jumps back up after each cycle, where OneTrainer's climbs smoothly");
  }
  const Setting warmup = args["learning_rate_warmup_steps"];
  warmup.number() > 1 ? out.set("scheduler.warmup_steps", static_cast<int64_t>(warmup.number() / accumulation), warmup,
                                "OneTrainer counts batches")
                      : out.copy_if_on("scheduler.warmup_share", warmup);
  if (const Setting floor = args["learning_rate_min_factor"]; floor.is_on() && out.value("optimizer.lr").is_number())
    out.set("scheduler.final_lr", floor.number() * out.value("optimizer.lr").get<double>(), floor);
}

void import_objective(Import& out, const Keys& args) {
  const Setting distribution = args["timestep_distribution"];
  const bool normal = distribution.word() == "logit_normal";
  out.set("objective.timesteps", normal ? "logit_normal" : "uniform", distribution);
  if (!matches("uniform logit_normal", distribution.word()))
    distribution.unsupported("Gesso has uniform and logit-normal timesteps, and draws uniformly");
  if (normal) {
    out.copy("objective.logit_mean", args["noising_bias"]);
    out.set("objective.logit_std", args["noising_weight"].number() + 1, args["noising_weight"]);
  }
  const Setting dynamic = args["dynamic_timestep_shifting"];
  dynamic.flag() && out.model().value("flows", true) ? out.set("objective.shift", "resolution", dynamic)
                                                     : out.copy("objective.shift", args["timestep_shift"]);
  out.set("objective.timestep_range", {args["min_noising_strength"].number(), args["max_noising_strength"].number()},
          args["max_noising_strength"]);
  Import::credit("objective.timestep_range", args["min_noising_strength"]);
  out.copy_if_on("objective.noise_offset", args["offset_noise_weight"]);
  if (args["loss_weight_fn"].word() == "min_snr_gamma") {
    out.copy("objective.min_snr", args["loss_weight_strength"]);
    Import::credit("objective.min_snr", args["loss_weight_fn"]);
  }
  if (!args["mse_strength"].is_on() && args["mae_strength"].number() == 1)
    out.set("objective.loss", "l1", args["mae_strength"]);
  if (!args["masked_training"].flag()) return args.dismiss("*masked_*", "masked_training is off");
  out.copy("objective.unmasked_weight", args["unmasked_weight"]);
}

void import_run(Import& out, const Keys& args) {
  out.copy("train.epochs", args["epochs"]);
  out.copy("train.batch_size", args["batch_size"]);
  out.copy("train.accumulation", args["gradient_accumulation_steps"]);
  const Setting clip = args["clip_grad_norm"];
  out.set("train.max_grad_norm", clip.number(), clip);
  copy_float_type(out, "train.precision", args["train_dtype"]);
  if (args["compile"].flag()) out.set("compile.name", "auto", args["compile"]);
  if (const Setting ema = args["ema"]; ema.is_on()) {
    out.copy("train.ema.decay", args["ema_decay"]);
    out.set("train.ema.place", ema.word() == "cpu" ? "host" : "device", ema);
  }
  if (args["multi_gpu"].flag() && args["device_indexes"].has_value()) {
    out.set("distributed.nproc", args["device_indexes"].numbers().size(), args["device_indexes"]);
    Import::credit("distributed.nproc", args["multi_gpu"]);
  }
  const Setting destination = args["output_model_destination"];
  if (const std::string name = fs::path(portable_path(destination.text())).stem(); !name.empty())
    out.set("output.name", name, destination, "exports go to the run folder");
  if (args["workspace_dir"].stated()) out.copy_path("output.dir", args["workspace_dir"]);
  copy_float_type(out, "output.dtype", args["output_dtype"]);
  if (const Setting form = args["output_model_format"];
      out.value("adapter.name") == "none" && form.word() != "diffusers")
    out.set("output.single_file", true, form);
  copy_interval(out, "output.export_every", args, "save_every");
  if (args["backup_after_unit"].stated()) copy_interval(out, "output.save_every", args, "backup_after");
  if (args["rolling_backup"].flag()) out.copy("output.keep", args["rolling_backup_count"]);
}

/// Concepts and samples are in the config, or else in a file beside it.
Json listed(Import& out, const Keys& args, const std::string& key, const std::string& file_key,
            const std::string& target) {
  const Setting list = args[key];
  if (list.has_value()) {
    Import::credit(target, list);
    args[file_key].not_needed("the config holds " + key + " itself");
    return list.key().value;
  }
  const Setting name = args[file_key];
  const auto file = name.stated() || out.find(name.text()) ? out.side_file(name, target) : std::nullopt;
  return file ? read_settings(*file) : Json::array();
}

void import_samples(Import& out, const Keys& args) {
  for (int64_t index = 0;
       const Json& entry : listed(out, args, "samples", "sample_definition_file_name", "sample.prompts")) {
    const Keys keys = out.defaults("sample_defaults").with(concat("samples.", index++, "."), entry);
    if (!keys["enabled"].flag() || !args["sample_after_unit"].is_on()) {
      keys.dismiss_own("*", "this sample is not drawn");
      continue;
    }
    std::vector used{keys["prompt"],          keys["width"],     keys["height"],         keys["seed"],
                     keys["diffusion_steps"], keys["cfg_scale"], keys["negative_prompt"]};
    Json prompt{{"prompt", keys["prompt"].text()}, {"seed", keys["seed"].integer()}};
    if (keys["width"].is_on()) prompt["size"] = sample_size(out, keys["width"].number(), keys["height"].number());
    if (keys["diffusion_steps"].is_on()) prompt["steps"] = keys["diffusion_steps"].integer();
    if (keys["cfg_scale"].has_value()) prompt["guidance"] = keys["cfg_scale"].number();
    if (keys["negative_prompt"].has_value()) prompt["negative"] = keys["negative_prompt"].text();
    if (const Setting sampler = keys["noise_scheduler"]; sampler.has_value() && sampler_for(out, sampler) != "auto")
      prompt["sampler"] = sampler_for(out, used.emplace_back(sampler));
    out.add_prompt(prompt, used);
  }
  out.value("sample.prompts").is_null() ? args.dismiss("sample_after*", "no samples are drawn")
                                        : copy_interval(out, "sample.every", args, "sample_after");
}

}  // namespace

bool is_onetrainer(const Input& input) {
  return input.settings.is_object() && has_any(input.settings, "__version training_method base_model_name");
}

void import_onetrainer(Import& out, const Input& input) {
  const Json& config = input.settings;
  const Json version = config.value("__version", Json(11));  // its presets have none, and are current
  if (version != 10 && version != 11) {
    fail("It has OneTrainer's version ", version, ", and Gesso reads 10 and 11. ",
         version > 11 ? "Upgrade Gesso." : "Load it in a current OneTrainer, and save it again.");
  }
  Json stated = config;
  Json optimizer = config.value("optimizer", Json::object());
  stated.erase("optimizer");
  for (const char* whole : {"optimizer_defaults", "secrets", "cloud"}) {
    if (stated.contains(whole)) stated[whole] = true;
  }
  stated = dotted(stated);
  if (optimizer.contains("optimizer")) stated["optimizer.optimizer"] = optimizer["optimizer"];
  optimizer.erase("optimizer");
  if (stated.value("clip_grad_norm", Json(1)).is_null()) stated["clip_grad_norm"] = 0;

  const Keys args = out.defaults_for_model(stated).with("", stated);
  import_model(out, args);
  import_run(out, args);
  import_rates(out, args, optimizer);
  import_objective(out, args);
  import_samples(out, args);
  import_onetrainer_concepts(out, args, listed(out, args, "concepts", "concept_file_name", "data"));
}

}  // namespace gesso::import
