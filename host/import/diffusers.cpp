// diffusers' example scripts: the model, the length, the rates and the output.

#include "import/diffusers.h"

#include "hub/repository.h"
#include "import/command.h"
#include "import/reading.h"
#include "import/tasks.h"
#include "util/text.h"

namespace gesso::import {
namespace {

void import_quantization(Import& out, const Keys& args) {
  if (const Setting fp8 = args["do_fp8_training"]; fp8.flag()) {
    out.set("memory.quantize", "fp8", fp8);
    out.set("compile.matmul", "fp8", fp8);
  }
  const auto file = out.side_file(args["bnb_quantization_config_path"], "memory.quantize");
  if (!file) return;
  const Keys bnb = out.defaults("bnb_defaults", "bnb.").with("bnb.", read_settings(*file));
  if (bnb["load_in_8bit"].flag()) out.set("memory.quantize", "int8", bnb["load_in_8bit"]);
  if (!bnb["load_in_4bit"].flag()) return bnb.dismiss("bnb_4bit_*", "load_in_4bit is off");
  const Setting type = bnb["bnb_4bit_quant_type"];
  out.set("memory.quantize", "nf4", bnb["load_in_4bit"]);
  type.word() == "nf4" ? Import::credit("memory.quantize", type) : type.unsupported("Gesso's 4 bits are NF4");
}

void import_model(Import& out, const Keys& args) {
  out.copy_path("model.path", args["pretrained_model_name_or_path pretrained_teacher_model"]);
  if (const Setting vae = args["pretrained_vae_model_name_or_path"];
      matches(out.rules()["stock_vaes"], vae.text()) && !out.find(vae.text())) {
    vae.unsupported("Gesso uses the model's own VAE, in a type in which it cannot overflow; model.vae names a file");
  } else {
    out.copy_path("model.vae", vae);
  }
  out.copy("model.max_tokens", args["max_sequence_length"]);
  if (const Setting layers = args["text_encoder_out_layers"]; layers.has_value()) {
    const auto own = out.model().value("encoder_layers", std::vector<double>());
    layers.numbers() == own
        ? layers.not_needed("those are the model's own")
        : layers.unsupported("Gesso reads the layers of the text encoder that the model's pipeline reads");
  }
  import_quantization(out, args);
}

void import_run(Import& out, const Keys& args) {
  const Setting steps = args["max_train_steps"];
  const Setting epochs = args["num_train_epochs"];
  const Setting prior = args["with_prior_preservation"];
  if (steps.has_value()) {
    out.copy("train.steps", steps);
    epochs.not_needed("max_train_steps takes its place");
  } else {
    out.copy("train.epochs", epochs);
    if (prior.flag())
      epochs.unsupported("Gesso's epoch is one pass over the instance images, however many class images there are");
  }
  const Setting batch = args["train_batch_size"];
  out.copy("train.batch_size", batch);
  if (prior.flag()) {
    out.set("train.batch_size", 2 * batch.integer(), batch,
            "doubled, since the script adds a class image to each one, and Gesso counts those too");
  }
  out.copy("train.accumulation", args["gradient_accumulation_steps"]);
  out.copy("train.seed", args["seed"]);
  const Setting clip = args["max_grad_norm"];
  out.copy("train.max_grad_norm", clip);
  if (clip.stated() && !clip.is_on())
    clip.settle(Fate::carried, "that turns clipping off, where the script would learn nothing");
  if (const Setting ema = args["use_ema"]; ema.flag())
    out.set("train.ema.decay", out.rules()["ema_decay"], ema,
            "the script's result is the export with -ema in its name");
}

void import_optimizer(Import& out, const Keys& args) {
  const Setting adafactor = args["use_adafactor"];
  const bool is_adafactor = adafactor.flag();
  if (is_adafactor) adafactor.key().value = adafactor.key().name;
  out.set_optimizer(is_adafactor ? adafactor : args["optimizer"], args["learning_rate"], std::identity());
  const Json rule = out.rules()["options"].at(out.value("optimizer.name").get<std::string>());
  if (const Setting small = args["use_8bit_adam"]; small.flag() && rule.contains("in_8_bits"))
    out.set("optimizer.name", rule["in_8_bits"], small);
  if (is_adafactor) {
    args.dismiss("adam_beta? adam_epsilon", "the chosen optimizer does not read it");
  } else {
    out.set("optimizer.betas", {args["adam_beta1"].number(), args["adam_beta2"].number()}, args["adam_beta1"]);
    Import::credit("optimizer.betas", args["adam_beta2"]);
  }
  for (const auto& [option, name] : rule["numbers"].items()) {
    if (const Setting value = args[name]; value.has_value()) out.set("optimizer." + option, value.number(), value);
  }
  for (const auto& [option, name] : rule["flags"].items()) {
    const Setting value = args[name];
    out.set("optimizer." + option, value.flag(), value,
            value.flag() ? "" : "the script takes any text for true, and Gesso follows the setting");
  }
}

void import_rate_scale(Import& out, const Keys& args) {
  const Setting scale = args["scale_lr"];
  if (!scale.flag()) return;
  const Json ranks = out.value("distributed.nproc");
  const bool doubles = out.model().value("scales_by_class_images", false) && args["with_prior_preservation"].flag();
  const double images = args["train_batch_size"].number() * args["gradient_accumulation_steps"].number() *
                        (ranks.is_null() ? 1 : ranks.get<double>()) * (doubles ? 2 : 1);
  out.set("optimizer.lr", args["learning_rate"].number() * images, args["learning_rate"]);
  Import::credit("optimizer.lr", scale);
}

/// For the text encoders, or for the tokens of pivotal tuning.
void import_second_rate(Import& out, const Keys& args) {
  const Setting rate = args["text_encoder_lr"];
  if (!rate.is_on() || matches(out.rules()["one_rate"], args["optimizer"].word())) {
    rate.not_needed("the script takes learning_rate then");
  } else if (out.count_of("embeddings") > 0) {
    set_embedding_rates(out, rate.number(), rate);
  } else {
    out.copy("optimizer.text_encoder_lr", rate);
  }
  if (const Setting decay = args["adam_weight_decay_text_encoder"]; decay.has_value()) {
    decay.number() == args["adam_weight_decay"].number()
        ? Import::credit("optimizer.weight_decay", decay)
        : decay.unsupported("Gesso has one weight decay, and takes adam_weight_decay");
  }
}

void import_text_encoders(Import& out, const Keys& args) {
  const Setting trains = args["train_text_encoder"];
  const Setting rate = args["text_encoder_lr"];
  const Setting share = args["train_text_encoder_frac"];
  const bool can = out.model().value("trains_encoders", true);
  const bool stopped = (share.has_value() && !share.is_on()) ||
                       (out.model().value("zero_rate_freezes", false) && rate.has_value() && !rate.is_on());
  if (args["train_text_encoder_ti"].flag()) {
    if (trains.flag()) trains.reject("left out beside train_text_encoder_ti, as the script demands");
    import_second_rate(out, args);
  }
  if (!trains.flag() || !can || stopped) {
    out.set("adapter.text_encoders", false, trains, trains.flag() && stopped ? "their rate or their share is 0" : "");
    if (trains.flag() && !can) trains.unsupported("neither Gesso nor this script trains that text encoder");
    return args.dismiss("text_encoder_lr adam_weight_decay_text_encoder train_text_encoder_frac",
                        "text encoders are not trained");
  }
  const bool adapts = out.value("adapter.name") != "none";
  out.set("adapter.text_encoders", true, trains, adapts ? "Gesso adapts their MLPs too, beside their attention" : "");
  if (out.model().contains("encoders_differ")) trains.unsupported(out.model()["encoders_differ"]);
  import_second_rate(out, args);
}

void import_schedule(Import& out, const Keys& args) {
  const Setting name = args["lr_scheduler"];
  copy_schedule(out, name);
  if (name.word() == "constant") return args["lr_warmup_steps"].not_needed("the constant schedule has no warm-up");
  out.copy("scheduler.warmup_steps", args["lr_warmup_steps"]);
  if (out.model().value("stretches_schedule", false) && args["gradient_accumulation_steps"].integer() > 1)
    name.settle(Fate::carried, "the script stretches it by the accumulation over the GPUs, and Gesso does not");
  if (name.word() == "cosine_with_restarts")
    out.set("scheduler.cycles", args["lr_num_cycles"].integer(), args["lr_num_cycles"]);
  if (name.word() != "polynomial") return;
  out.set("scheduler.power", args["lr_power"].number(), args["lr_power"]);
  out.set("scheduler.final_lr", std::min(out.rules()["polynomial_end"], out.value("optimizer.lr")), name);
}

void import_output(Import& out, const Keys& args) {
  out.copy_path("output.dir", args["output_dir"]);
  out.copy("output.save_every", args["checkpointing_steps"]);
  out.copy("output.export_every", args["save_steps"]);
  copy_float_type(out, "output.dtype", args["save_weight_dtype"]);
  out.copy_if_on("output.keep", args["checkpoints_total_limit"]);
  out.copy_if_on("output.keep_exports", args["checkpoints_total_limit"]);
  if (const Setting upcast = args["upcast_before_saving"]; upcast.flag()) out.set("output.dtype", "fp32", upcast);
  const Setting push = args["push_to_hub"];
  const Setting repository = args["hub_model_id"];
  if (!push.flag()) return repository.not_needed("push_to_hub is off");
  if (!is_hub_id(repository.text())) {
    const char* advice = "nothing is pushed until output.hub.repo names the repository with its owner, as owner/name";
    if (repository.has_value()) repository.unsupported(advice);
    return push.unsupported(advice);
  }
  out.set("output.hub.repo", repository.text(), repository);
  out.set("output.hub.private", true, push, "the script makes a public repository; set false for that");
}

}  // namespace

bool is_diffusers(const Input& input) {
  if (input.script.empty()) return false;
  if (has_any(input.flags, "instance_prompt instance_data_dir")) return true;
  const Json script = model_of_script(Import::rules_of("diffusers"), input.script);
  return !script.is_null() && !has_any(input.flags, script.value("foreign_flags", ""));
}

void import_diffusers(Import& out, const Input& input) {
  const Json script = model_of_script(out.rules(), input.script);
  if (script.is_null()) {
    fail("It runs ", input.script, ", which has the flags of diffusers' DreamBooth scripts, but is none that Gesso ",
         "knows. If it is a renamed copy of one, put the original name in the command.");
  }
  std::string names;
  for (const std::string& group : split(script.value("flags", ""), " "))
    names += out.rules()["flags"].value(group, group) + " ";
  const Json flags = with_full_names(input.flags, names);
  Json stated = flags;
  stated["script"] = input.script;
  const Keys args = out.defaults_for_model(stated).with("", flags);
  import_model(out, args);
  import_diffusers_embeddings(out, args);
  import_diffusers_adapter(out, args);
  import_launch(out, args, input.launcher);
  import_run(out, args);
  import_optimizer(out, args);
  import_rate_scale(out, args);
  import_text_encoders(out, args);
  import_schedule(out, args);
  import_diffusers_datasets(out, args);
  import_diffusers_objective(out, args);
  import_diffusers_samples(out, args);
  import_output(out, args);
  copy_wandb(out, args["report_to"], args["tracker_project_name tracker_name"], fs::path(input.script).stem());
}

}  // namespace gesso::import
