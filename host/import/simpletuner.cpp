// SimpleTuner's config.json.

#include "import/simpletuner.h"

#include <cmath>

#include "import/reading.h"
#include "import/tasks.h"
#include "util/text.h"

namespace gesso::import {
namespace {

void import_model(Import& out, const Keys& args) {
  const Setting path = args["pretrained_model_name_or_path"];
  const Setting flavour = args["model_flavour"];
  const Json release = out.model().value("flavours", Json::object()).value(flavour.word(), Json());
  out.copy_path("model.path", path);
  if (path.has_value()) flavour.not_needed("pretrained_model_name_or_path names the model");
  if (!path.has_value() && !release.is_null()) out.set("model.path", release, flavour);
  copy_fixed(out, flavour);
  const std::string differs = out.model().value("differences", Json::object()).value(flavour.word(), "");
  if (!differs.empty()) flavour.unsupported(differs);
  if (!path.has_value() && release.is_null())
    flavour.unsupported("Gesso knows no release of that name that it reads; set model.path to its folder or its file");

  const Setting vae = args["pretrained_vae_model_name_or_path"];
  if (matches(out.model().value("foreign_vae", ""), vae.text())) {
    vae.not_needed("it is another model's, which SimpleTuner passes over too");
  } else if (matches("*.safetensors *.sft /* .* ?:*", vae.text()) || (vae.has_value() && out.find(vae.text()))) {
    out.copy_path("model.vae", vae);
    if (matches("*.safetensors", vae.text()))
      vae.settle(Fate::carried, "SimpleTuner loads the stock VAE in place of a single file, and Gesso loads this one");
  } else if (vae.has_value()) {
    vae.unsupported(
        "Gesso uses the model's own VAE, in fp32 if fp16 would overflow; for another, download it and set model.vae");
  }
  if (const Setting length = args["tokenizer_max_length"]; !matches(out.model()["ignores"], length.key().name)) {
    const int64_t most = out.model().value("most_tokens", length.integer());
    length.integer() > most && !args["i_know_what_i_am_doing"].flag()
        ? out.set("model.max_tokens", most, length, "SimpleTuner takes no more without i_know_what_i_am_doing")
        : out.copy_if_on("model.max_tokens", length);
  }

  const Setting stored = args["base_model_precision"];
  if (!stored.is_on() || args["model_type"].word() == "full") return;
  const std::string format =
      matches("*fp8*", stored.word()) ? "fp8" : (matches("*int8*", stored.word()) ? "int8" : "nf4");
  out.set("memory.quantize", format, stored);
  if (!matches("*fp8* *int8* *nf4*", stored.word())) stored.unsupported("Gesso has int8, fp8 and NF4, and uses NF4");
  if (args["quantize_activations"].flag() && format != "nf4")
    out.set("compile.matmul", format, args["quantize_activations"]);
}

void import_prediction(Import& out, const Keys& args) {
  const Setting type = args["prediction_type"];
  if (out.model().value("flows", true)) {
    if (!type.has_value()) return;
    return matches("flow flow?matching", type.word())
               ? type.not_needed("that is what this model predicts")
               : type.unsupported("this model predicts a flow, and is trained so, as it is by SimpleTuner");
  }
  const bool is_v = matches("vpred v?prediction", type.word());
  if (type.has_value() && !is_v && !matches("eps epsilon", type.word()))
    type.reject("epsilon or v_prediction, which are those that Gesso trains for this model");
  if (type.has_value()) out.set("model.prediction", is_v ? "v" : "epsilon", type);
  const Setting rescale = args["rescale_betas_zero_snr"];
  if (rescale.stated() || is_v) out.set("model.zero_terminal_snr", rescale.flag(), rescale);
}

void import_clipping(Import& out, const Keys& args) {
  const Setting limit = args["max_grad_norm"];
  const Setting method = args["grad_clip_method"];
  if (!matches("value norm", method.word())) method.reject("value or norm");
  if (matches(out.rules()["never_clipped"].get<std::string>(), args["optimizer"].word())) {
    out.set("train.max_grad_norm", 0, limit, "SimpleTuner does not clip for this optimizer");
    return method.not_needed("SimpleTuner does not clip for this optimizer");
  }
  const bool by_value = method.word() == "value";
  const double size = std::isinf(limit.number()) ? 0 : std::max(limit.number(), 0.0);
  out.set(by_value ? "train.max_grad_value" : "train.max_grad_norm", size, limit);
  by_value ? out.set("train.max_grad_norm", 0, method) : Import::credit("train.max_grad_norm", method);
  if (by_value && args["fsdp_enable"].flag())
    method.settle(Fate::carried, "SimpleTuner skips this under FSDP, and Gesso clips");
}

void import_run(Import& out, const Keys& args) {
  const Setting steps = args["max_train_steps"];
  const Setting epochs = args["num_train_epochs"];
  if (steps.is_on() && epochs.is_on() && epochs.stated())
    fail("max_train_steps and num_train_epochs are both set, which SimpleTuner refuses too. Set one to 0.");
  steps.is_on() ? out.copy("train.steps", steps) : out.copy("train.epochs", epochs);
  out.copy("train.batch_size", args["train_batch_size"]);
  out.copy("train.accumulation", args["gradient_accumulation_steps"]);
  const Setting seed = args["seed"];
  seed.integer() == -1 ? seed.not_needed("it asks for any seed") : out.copy("train.seed", seed);
  copy_float_type(out, "train.precision", args["mixed_precision"]);
  if (args["use_ema"].flag()) {
    out.copy("train.ema.decay", args["ema_decay"]);
    Import::credit("train.ema.decay", args["use_ema"]);
    out.set("train.ema.place", args["ema_device"].word() == "cpu" ? "host" : "device", args["ema_device"]);
  } else {
    args.dismiss("ema_*", "use_ema is off");
  }
  if (args["dynamo_backend"].is_on()) {
    const bool tunes = matches("max-autotune*", args["dynamo_mode"].word());
    out.set("compile.name", tunes ? "autotune" : "auto", args[tunes ? "dynamo_mode" : "dynamo_backend"]);
    Import::credit("compile.name", args["dynamo_backend"]);
  }
  if (args["num_processes"].integer() > 1 && args["num_machines"].integer() <= 1)
    out.copy("distributed.nproc", args["num_processes"]);
  if (args["fsdp_enable"].flag()) {
    out.set("distributed.strategy", "fsdp", args["fsdp_enable"], "pass --nproc with the number of GPUs");
    out.copy("distributed.reshard", args["fsdp_reshard_after_forward"]);
    if (const Setting wrap = args["fsdp_transformer_layer_cls_to_wrap"]; wrap.has_value())
      out.set("distributed.wrap", wrap.key().value.is_array() ? wrap.key().value : Json(split(wrap.text(), ",")), wrap);
  }
  if (args["vae_cache_ondemand"].flag()) out.set("cache.fill", "on_demand", args["vae_cache_ondemand"]);
}

void import_rates(Import& out, const Keys& args) {
  const Setting config = args["optimizer_config"];
  out.set_optimizer(args["optimizer"], args["learning_rate"], [&](const Keys& defaults) {
    Json stated = Json::object();
    std::string name;
    for (const std::string& part : split(config.text(), ",")) {
      const size_t equals = part.find('=');
      if (equals != std::string::npos) name = trim(part.substr(0, equals));
      stated[name] = stated.value(name, "") + (equals != std::string::npos ? part.substr(equals + 1) : "," + part);
      Import::credit("optimizer", config);
    }
    return defaults.with_keys_of(args, "optimizer_beta? prodigy_steps").with("optimizer_config.", stated);
  });
  if (out.value("adapter.text_encoders") == true) out.copy("optimizer.text_encoder_lr", args["text_encoder_lr"]);
  if (!args["lr_scale"].flag() || out.value("optimizer.lr").is_null()) return;
  const double images = args["train_batch_size"].number() * args["gradient_accumulation_steps"].number() *
                        std::max(args["num_processes"].number(), 1.0);
  const Setting by_root = args["lr_scale_sqrt"];
  out.set("optimizer.lr", args["learning_rate"].number() * (by_root.flag() ? std::sqrt(images) : images),
          args["lr_scale"], "scaled by the images in a step, on the GPUs that num_processes counts");
  if (by_root.flag()) Import::credit("optimizer.lr", by_root);
}

void import_schedule(Import& out, const Keys& args) {
  const Setting name = args["lr_scheduler"];
  if (matches(out.rules()["never_scheduled"].get<std::string>(), args["optimizer"].word())) {
    name.not_needed("SimpleTuner keeps the rate constant for this optimizer");
    return out.copy_if_on("scheduler.warmup_steps", args["lr_warmup_steps"]);
  }
  copy_schedule(out, name);
  out.copy_if_on("scheduler.warmup_steps", args["lr_warmup_steps"]);
  if (matches("cosine* sine", name.word()) && args["lr_warmup_steps"].is_on())
    args["lr_warmup_steps"].settle(Fate::carried, "SimpleTuner takes it for half a wave here, and Gesso for a warm-up");
  if (name.word() == "cosine_with_restarts") {
    name.settle(Fate::carried, "SimpleTuner keeps the rate constant under this name, and Gesso runs the cycles");
    out.set("scheduler.cycles", args["lr_num_cycles"].integer(), args["lr_num_cycles"]);
  }
  if (name.word() == "polynomial") out.set("scheduler.power", args["lr_power"].number(), args["lr_power"]);
  if (!matches("cosine* sine polynomial", name.word())) return;
  const Setting end = args["lr_end"];
  out.value("optimizer.lr") >= end.number() ? out.copy("scheduler.final_lr", end)
                                            : end.unsupported("it is above the rate, which in Gesso falls to 0");
}

void import_objective(Import& out, const Keys& args) {
  if (out.model().value("flows", true)) {
    const Setting uniform = args["flow_use_uniform_schedule"];
    out.set("objective.timesteps", uniform.flag() ? "uniform" : "logit_normal", uniform);
    if (!uniform.flag()) out.copy("objective.logit_std", args["flow_sigmoid_scale"]);
    const Setting shift = args["flow_schedule_shift"];
    const Setting automatic = args["flow_schedule_auto_shift"];
    automatic.flag() ? copy_dynamic_shift(out, automatic)
                     : out.set("objective.shift", shift.is_on() ? shift.number() : 1, shift);
    shift.not_needed("flow_schedule_auto_shift takes its place");
    if (out.model().contains("guidance_key")) out.copy("objective.guidance", args[out.model()["guidance_key"]]);
    const Setting flavour = args["model_flavour"];
    const Json forced = out.model().value("forced_guidance", Json::object());
    for (const auto& [flavours, guidance] : forced.items()) {
      if (!matches(flavours, flavour.word())) continue;
      out.set("objective.guidance", guidance, flavour);
      args["flux_guidance_value"].settle(Fate::carried,
                                         "SimpleTuner sets the distilled guidance itself for this model");
    }
  } else {
    out.copy_if_on("objective.min_snr", args["snr_gamma"]);
    if (args["offset_noise"].flag() && args["noise_offset_probability"].number() <= 0) {
      args["offset_noise"].not_needed("noise_offset_probability is 0");
    } else if (args["offset_noise"].flag()) {
      out.copy("objective.noise_offset", args["noise_offset"]);
      Import::credit("objective.noise_offset", args["offset_noise"]);
      if (args["noise_offset_probability"].number() < 1)
        args["noise_offset_probability"].unsupported("Gesso offsets the noise of every image");
    }
  }
  out.copy("objective.loss", args["loss_type"]);
  if (!matches("huber smooth_l1", args["loss_type"].word())) return;
  out.copy("objective.huber_c", args["huber_c"]);
  out.copy("objective.huber_schedule", args["huber_schedule"]);
}

/// The settings, with or without "--", as a plain file has them or as the web page wraps them.
Json settings_in(const Json& file) {
  const bool wrapped = file.value("config", Json()).is_object();
  Json stated = Json::object();
  const auto add = [&](const std::string& name, const Json& value) {
    const std::string plain = name.starts_with("--") ? name.substr(2) : name;
    if (stated.contains(plain)) stated[plain + " (the earlier of two)"] = Json(stated[plain]);
    stated[plain] = value;
  };
  for (const auto& [name, value] : file.items()) {
    if (!wrapped || name != "config") add(name, value);
  }
  if (!wrapped) return stated;
  for (const auto& [name, value] : file["config"].items()) add(name, value);
  return stated;
}

Keys identify(Import& out, const Json& stated) {
  SourceKey key{.name = "model_family", .value = stated.value("model_family", Json())};
  const Setting family(key);
  if (!family.has_value())
    fail("It has no model_family, so its model is not known. Add that, as today's SimpleTuner requires too.");
  Json signs = stated;
  for (Json& value : signs) {
    if (value.is_structured()) value = !value.empty();  // a table of options turns its method on
  }
  const Keys defaults = out.defaults_for_model(signs);
  if (!out.model().contains("signs")) {
    const Json& others = out.rules()["other_families"];
    fail("It trains ", others.value(family.word(), "a model that Gesso does not know"), " (model_family is ",
         to_text(key.value).substr(0, 100), "). ", out.rules()["families"].get<std::string>());
  }
  return defaults.with("", stated);
}

}  // namespace

bool is_simpletuner(const Input& input) {
  return has_any(input.settings, input.settings.is_array()
                                     ? "instance_data_dir dataset_type resolution_type cache_dir_vae"
                                     : "*model_family *data_backend_config");
}

void import_simpletuner(Import& out, const Input& input) {
  if (input.settings.is_array())
    return import_simpletuner_datasets(out, out.defaults_for_model(Json::object()), input.settings);
  const Keys args = identify(out, settings_in(input.settings));
  import_model(out, args);
  import_prediction(out, args);
  import_simpletuner_adapter(out, args);
  import_clipping(out, args);
  import_run(out, args);
  import_rates(out, args);
  import_schedule(out, args);
  import_objective(out, args);
  import_simpletuner_outputs(out, args);
  import_simpletuner_datasets(out, args, Json());
}

}  // namespace gesso::import
