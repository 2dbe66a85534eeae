// SimpleTuner's config.json.

#include "import/simpletuner.h"

#include <cmath>

#include "import/reading.h"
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

  const Setting vae = args["pretrained_vae_model_name_or_path"];
  if (matches("*.safetensors *.sft /* .* ?:*", vae.text()) || (vae.has_value() && out.find(vae.text()))) {
    out.copy_path("model.vae", vae);
    if (matches("*.safetensors", vae.text()))
      vae.settle(Fate::carried, "SimpleTuner loads the stock VAE in place of a single file, and Gesso loads this one");
  } else if (vae.has_value()) {
    vae.unsupported(
        "Gesso uses the model's own VAE, in fp32 if fp16 would overflow; for another, download it and set model.vae");
  }
  out.copy_if_on("model.max_tokens", args["tokenizer_max_length"]);

  const Setting stored = args["base_model_precision"];
  if (!stored.is_on() || args["model_type"].word() == "full") return;
  const std::string format =
      matches("*fp8*", stored.word()) ? "fp8" : (matches("*int8*", stored.word()) ? "int8" : "nf4");
  out.set("memory.quantize", format, stored);
  if (!matches("*fp8* *int8* *nf4*", stored.word())) stored.unsupported("Gesso has int8, fp8 and NF4, and uses NF4");
  if (args["quantize_activations"].flag() && format != "nf4")
    out.set("compile.matmul", format, args["quantize_activations"]);
}

void import_lycoris(Import& out, const Keys& args) {
  out.set("adapter.name", "lokr", args["lora_type"]);
  args.dismiss("lora_rank lora_alpha lora_dropout *_lora_target", "LyCORIS reads its own file");
  const auto file = out.side_file(args["lycoris_config"], "adapter");
  if (!file) return;
  const Keys keys = out.defaults("").with("lycoris.", dotted(read_settings(*file)));
  const bool lokr = keys["algo"].word() == "lokr";
  out.set("adapter.name", lokr ? "lokr" : "lora", keys["algo"]);
  if (!matches("lokr lora locon", keys["algo"].word()))
    keys["algo"].unsupported("Gesso has LoRA, DoRA and LoKr, and trains a LoRA in its place");
  if (keys["linear_dim"].is_on())
    out.set("adapter.rank", std::min<int64_t>(keys["linear_dim"].integer(), 4096), keys["linear_dim"]);
  out.copy_if_on("adapter.alpha", keys["linear_alpha"]);
  if (lokr && keys["factor"].number() > 0) out.copy("adapter.factor", keys["factor"]);
  const Setting modules = keys["apply_preset.target_module"];
  if (modules.has_value())
    out.set("adapter.targets",
            Json::array(
                {modules.key().value.size() == 1 && matches("*Attention", modules.text()) ? "attention" : "default"}),
            modules);
}

void import_adapter(Import& out, const Keys& args) {
  out.copy("adapter.text_encoders", args["train_text_encoder"]);
  if (const Setting type = args["model_type"]; type.word() == "full") {
    out.set("adapter.name", "none", type);
    if (args["mixed_precision"].word() == "bf16") out.set("train.weights", "bf16", args["mixed_precision"]);
    return args.dismiss("lora_* lycoris_config use_dora *_lora_target", "all weights are trained");
  }
  Import::credit("adapter.name", args["model_type"]);
  out.copy_path("adapter.init_from", args["init_lora"]);
  if (args["lora_type"].word() == "lycoris") return import_lycoris(out, args);
  out.set("adapter.name", args["use_dora"].flag() ? "dora" : "lora",
          args[args["use_dora"].flag() ? "use_dora" : "lora_type"]);
  out.copy("adapter.rank", args["lora_rank"]);
  out.copy("adapter.alpha", args["lora_alpha"].is_on() ? args["lora_alpha"] : args["lora_rank"]);
  out.copy("adapter.dropout", args["lora_dropout"]);
  args["lora_dropout"].settle(Fate::carried, "it drops low-rank features, where PEFT drops inputs");
  const Setting modules = args["peft_lora_target_modules"];
  if (modules.has_value() && modules.key().value.is_array())
    return out.set("adapter.targets", modules.key().value, modules);
  const Setting preset = args[out.model().value("target_key", "lora_target")];
  const Json& presets = out.model()["targets"];
  out.set("adapter.targets", presets.value(preset.word(), presets["default"]), preset);
  if (preset.has_value() && !presets.contains(preset.word()))
    preset.unsupported("Gesso does not know these layers; set adapter.targets");
}

void import_run(Import& out, const Keys& args) {
  const Setting steps = args["max_train_steps"];
  const Setting epochs = args["num_train_epochs"];
  if (steps.is_on() && epochs.is_on() && epochs.stated())
    fail("max_train_steps and num_train_epochs are both set, which SimpleTuner refuses too. Set one to 0.");
  steps.is_on() ? out.copy("train.steps", steps) : out.copy("train.epochs", epochs);
  out.copy("train.batch_size", args["train_batch_size"]);
  out.copy("train.accumulation", args["gradient_accumulation_steps"]);
  out.copy("train.seed", args["seed"]);
  copy_float_type(out, "train.precision", args["mixed_precision"]);
  out.copy("train.max_grad_norm", args["max_grad_norm"]);
  const Setting clipping = args["grad_clip_method"];
  clipping.word() == "norm" ? clipping.not_needed("Gesso always clips the norm")
                            : clipping.unsupported("Gesso clips the gradients' norm at max_grad_norm, not each value");
  if (args["use_ema"].flag()) {
    out.copy("train.ema.decay", args["ema_decay"]);
    Import::credit("train.ema.decay", args["use_ema"]);
    out.set("train.ema.place", args["ema_device"].word() == "cpu" ? "host" : "device", args["ema_device"]);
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
  out.copy_path("output.dir", args["output_dir"]);
  const Setting interval = args["checkpoint_step_interval checkpointing_steps"];
  const Setting by_epochs = args["checkpoint_epoch_interval"];
  by_epochs.is_on() && !(interval.stated() && interval.is_on())
      ? out.set("output.save_every", in_epochs(by_epochs), by_epochs)
      : out.copy_if_on("output.save_every", interval);
  out.copy_if_on("output.keep", args["checkpoints_total_limit"]);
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
    return defaults.with_keys_of(args, "optimizer_beta?").with("optimizer_config.", stated);
  });
  if (args["train_text_encoder"].flag()) out.copy("optimizer.text_encoder_lr", args["text_encoder_lr"]);

  const Setting name = args["lr_scheduler"];
  copy_schedule(out, name);
  out.copy_if_on("scheduler.warmup_steps", args["lr_warmup_steps"]);
  if (matches("cosine* sine", name.word()) && args["lr_warmup_steps"].is_on())
    args["lr_warmup_steps"].settle(Fate::carried, "SimpleTuner takes it for half a wave here, and Gesso for a warm-up");
  if (name.word() == "cosine_with_restarts") {
    name.settle(Fate::carried, "SimpleTuner keeps the rate constant under this name, and Gesso runs the cycles");
    out.set("scheduler.cycles", args["lr_num_cycles"].integer(), args["lr_num_cycles"]);
  }
  if (name.word() == "polynomial") out.set("scheduler.power", args["lr_power"].number(), args["lr_power"]);
  if (matches("cosine* sine polynomial", name.word()) && out.value("optimizer.lr") >= args["lr_end"].number())
    out.copy("scheduler.final_lr", args["lr_end"]);
}

void import_objective(Import& out, const Keys& args) {
  if (out.model().value("flows", true)) {
    const Setting uniform = args["flow_use_uniform_schedule"];
    out.set("objective.timesteps", uniform.flag() ? "uniform" : "logit_normal", uniform);
    if (!uniform.flag()) out.copy("objective.logit_std", args["flow_sigmoid_scale"]);
    const Setting shift = args["flow_schedule_shift"];
    const Setting automatic = args["flow_schedule_auto_shift"];
    automatic.flag() ? out.set("objective.shift", "resolution", automatic)
                     : out.set("objective.shift", shift.is_on() ? shift.number() : 1, shift);
    shift.not_needed("flow_schedule_auto_shift takes its place");
    if (out.model().contains("guidance_key")) out.copy("objective.guidance", args[out.model()["guidance_key"]]);
  } else {
    out.copy_if_on("objective.min_snr", args["snr_gamma"]);
    if (args["offset_noise"].flag()) {
      out.copy("objective.noise_offset", args["noise_offset"]);
      Import::credit("objective.noise_offset", args["offset_noise"]);
      if (args["noise_offset_probability"].number() < 1)
        args["noise_offset_probability"].unsupported("Gesso offsets the noise of every picture");
    }
  }
  out.copy("objective.loss", args["loss_type"]);
  if (!matches("huber smooth_l1", args["loss_type"].word())) return;
  out.copy("objective.huber_c", args["huber_c"]);
  out.copy("objective.huber_schedule", args["huber_schedule"]);
}

void import_samples(Import& out, const Keys& args) {
  const bool disabled = args["validation_disable"].flag();
  std::vector<Setting> prompts;
  if (!disabled && args["validation_prompt"].has_value()) prompts.push_back(args["validation_prompt"]);
  if (const auto file = disabled ? std::nullopt : out.side_file(args["user_prompt_library"], "sample.prompts"))
    std::ranges::copy(out.defaults("").with("user_prompt_library.", read_settings(*file)).own(),
                      std::back_inserter(prompts));
  if (prompts.empty()) return args.dismiss("validation_* user_prompt_library", "no samples are drawn");

  const Setting sizes = args["validation_resolution"];
  for (const Setting& prompt : prompts) {
    const Json& value = prompt.key().value;
    for (const std::string& size : split(sizes.text(), ",")) {
      SourceKey one{.name = sizes.key().name, .value = size};
      const std::vector<double> sides = Setting(one).numbers();
      out.add_prompt({{"prompt", value.is_object() ? value.at("prompt") : Json(prompt.text())},
                      {"size", sample_size(out, sides.front(), sides.back())}},
                     {prompt, sizes});
    }
  }
  const Setting epochs = args["validation_epoch_interval"];
  const Setting steps = args["validation_step_interval validation_steps"];
  epochs.is_on() && !steps.stated() ? out.set("sample.every", in_epochs(epochs), epochs)
                                    : out.copy_if_on("sample.every", steps);
  out.copy("sample.guidance", args["validation_guidance"]);
  out.copy("sample.steps", args["validation_num_inference_steps"]);
  out.copy("sample.seed", args["validation_seed"].has_value() ? args["validation_seed"] : args["seed"]);
  if (!matches(out.model().value("ignores", ""), "validation_negative_prompt"))
    out.copy("sample.negative", args["validation_negative_prompt"]);
}

}  // namespace

bool is_simpletuner(const Input& input) {
  return has_any(input.settings,
                 input.settings.is_array() ? "instance_data_dir dataset_type" : "*model_family *data_backend_config");
}

void import_simpletuner(Import& out, const Input& input) {
  const Json config = input.settings.is_array() ? Json::object() : input.settings;
  Json backends = input.settings.is_array() ? input.settings : Json();
  Json stated = Json::object();
  for (const auto& [name, value] : config.items()) stated[name.starts_with("--") ? name.substr(2) : name] = value;
  const Keys args = out.defaults_for_model(stated).with("", stated);
  import_model(out, args);
  import_adapter(out, args);
  import_run(out, args);
  import_rates(out, args);
  import_objective(out, args);
  import_samples(out, args);
  import_simpletuner_datasets(out, args, std::move(backends));
}

}  // namespace gesso::import
