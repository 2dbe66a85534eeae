// kohya's sd-scripts and its GUI: the model, the adapter, the length, the rates and the output.

#include "import/kohya.h"

#include <cmath>

#include "import/reading.h"
#include "import/shell_words.h"
#include "util/text.h"

namespace gesso::import {
namespace {

/// The scripts take keys from any section.
Json without_sections(const Json& config) {
  Json flat = Json::object();
  for (const auto& [name, value] : config.items()) value.is_object() ? flat.update(value) : void(flat[name] = value);
  return flat;
}

class Kohya {
 public:
  Kohya(Import& out, Keys args, bool from_gui, std::string script)
      : out_(out), args_(std::move(args)), from_gui_(from_gui), script_(std::move(script)) {}

  void convert(const Keys& launcher) {
    out_.copy_path("model.path", args_["pretrained_model_name_or_path"]);
    const Json parts = out_.model()["parts"];
    for (const auto& [part, keys] : parts.items()) out_.copy_path("model." + part, args_[keys]);
    if (const Setting tokens = args_[out_.model()["tokens"]]; tokens.is_on())
      out_.set("model.max_tokens", tokens.integer() == 75 ? 77 : tokens.integer(), tokens);
    const Setting module = args_["network_module LoRA_type"];
    const bool adapts = module.has_value() || args_["network_dim"].stated() || matches("*network*", script_);
    adapts ? adapter(module) : whole_model(module);
    run(launcher);
    rates(adapts);
    schedule();
    output(adapts);
  }

 private:
  /// Keys such as optimizer_args, which hold more keys.
  Keys inner_keys(const Keys& outer, const std::string& name, const std::string& target) const {
    const Setting list = args_[name];
    if (list.has_value()) Import::credit(target, list);
    return outer.with(name + ".", list.has_value() ? parse_assignments(list.key().value) : Json());
  }

  void adapter(const Setting& module) {
    // The GUI has a field for each of network_args.
    const Keys network = inner_keys(from_gui_ ? args_ : out_.defaults(""), "network_args", "adapter");
    const Setting algorithm = network["algo"].has_value() ? network["algo"] : module;
    const bool lokr = matches("*lokr", algorithm.word());
    const bool dora = !lokr && matches("lycoris*", module.word()) && network["dora_wd"].flag();
    out_.set("adapter.name", lokr ? "lokr" : (dora ? "dora" : "lora"), module);
    Import::credit("adapter.name", algorithm);
    if (dora) Import::credit("adapter.name", network["dora_wd"]);
    if (matches("*loha *ia3 *oft* *dylora *glora *full *native* *lora?fa", algorithm.word()))
      algorithm.unsupported("Gesso has LoRA, DoRA and LoKr, and trains a LoRA in its place");

    const Setting rank = args_["network_dim"];
    out_.set("adapter.rank", lokr ? std::min<int64_t>(rank.integer(), 4096) : rank.integer(), rank);
    const Setting alpha = args_["network_alpha"];
    out_.set("adapter.alpha", alpha.is_on() ? Json(alpha.number()) : out_.value("adapter.rank"), alpha);
    if (lokr && network["factor"].number() > 0) out_.copy("adapter.factor", network["factor"]);
    network["factor"].not_needed("only a LoKr has a factor, and -1 is Gesso's auto");
    if (!lokr) out_.copy_if_on("adapter.dropout", args_["network_dropout"]);
    out_.copy_path("adapter.init_from", args_["network_weights lora_network_weights"]);

    const Setting blocks = network["train_blocks"];
    const Json targets = out_.model().value("train_blocks", Json::object()).value(blocks.word(), Json());
    targets.is_null() ? blocks.not_needed("all blocks are trained")
                      : out_.set("adapter.targets", Json::array({targets}), blocks);
    if (from_gui_ && !matches("*lycoris* *locon*", module.word()))
      args_.dismiss("conv_*", "not used by this LoRA_type");
    if (from_gui_ && !matches("*lycoris*", module.word()))
      args_.dismiss("dora_wd train_norm use_* rescaled", "not used by this LoRA_type");

    const Setting unet_only = args_["network_train_unet_only"];
    const bool cached =
        out_.model().value("cache_freezes_encoders", false) && args_["cache_text_encoder_outputs"].flag();
    text_encoders(!unet_only.flag() && !cached, unet_only, args_["text_encoder_lr"]);
  }

  void whole_model(const Setting& module) {
    out_.set("adapter.name", "none", module);
    const Setting trains = args_["train_text_encoder"];
    text_encoders(trains.flag(), trains, args_["learning_rate_te1 learning_rate_te"]);
    if (!trains.flag()) args_.dismiss("learning_rate_te*", "text encoders are not trained");
    if (args_["full_bf16"].flag()) out_.set("train.weights", "bf16", args_["full_bf16"]);
  }

  /// A rate of 0 turns them off too.
  void text_encoders(bool trained, const Setting& choice, const Setting& rate) {
    const double first = rate.has_value() ? rate.numbers()[0] : -1;
    out_.set("adapter.text_encoders", trained && first != 0, first == 0 ? rate : choice);
    if (!trained || first <= 0) return rate.not_needed("text encoders are not trained");
    encoder_rate_ = rate;
  }

  void run(const Keys& launcher) {
    const Setting epochs = args_["max_train_epochs"];
    const Setting steps = args_["max_train_steps"];
    const Setting gui_epochs = args_["epoch"];
    if (epochs.is_on()) {
      out_.copy("train.epochs", epochs);
      steps.not_needed("max_train_epochs takes its place");
    } else if (!(steps.stated() && steps.is_on()) && gui_epochs.is_on()) {
      out_.set("train.epochs", gui_epochs.integer(), gui_epochs,
               "only the GUI reads it; the script alone stops at 1600 steps");
    } else {
      out_.set("train.steps", steps.is_on() ? steps.integer() : 1600, steps);
    }
    out_.copy("train.batch_size", args_["train_batch_size"]);
    out_.copy_if_on("train.accumulation", args_["gradient_accumulation_steps"]);
    out_.copy("train.seed", args_["seed"]);
    out_.copy("train.max_grad_norm", args_["max_grad_norm"]);
    const Setting precision = args_["mixed_precision"];
    copy_float_type(
        out_, "train.precision",
        precision.stated() || !launcher["mixed_precision"].stated() ? precision : launcher["mixed_precision"]);
    launcher["mixed_precision"].not_needed("the script's own takes its place");

    const Setting ranks = (from_gui_ ? args_ : launcher)["num_processes"];
    if (!from_gui_ || args_["multi_gpu"].flag()) out_.copy_if_on("distributed.nproc", ranks);
    ranks.not_needed("multi_gpu is off");
    for (const Setting& fp8 : {args_["fp8_base"], args_["fp8_base_unet"]}) {
      if (fp8.flag() && out_.value("adapter.name") != "none") out_.set("memory.quantize", "fp8", fp8);
    }
  }

  void rates(bool adapts) {
    Setting name = args_["optimizer_type optimizer"];
    for (const auto& [flag, meaning] : {std::pair("use_8bit_adam", "AdamW8bit"), {"use_lion_optimizer", "Lion"}}) {
      if (args_[flag].flag()) (name = args_[flag]).key().value = meaning;
    }
    const Setting general = args_["learning_rate"];
    const Setting rate = adapts && args_["unet_lr"].is_on() ? args_["unet_lr"] : general;
    out_.set_optimizer(name, rate,
                       [&](const Keys& defaults) { return inner_keys(defaults, "optimizer_args", "optimizer"); });
    general.not_needed("every group has a rate of its own");
    if (out_.value("adapter.text_encoders") != true) return;
    const Setting own = encoder_rate_.value_or(general);
    if (out_.value("optimizer.lr").is_null())
      return own.not_needed("with relative_step the optimizer sets its own rate");
    out_.set("optimizer.text_encoder_lr", own.numbers()[0], own);
    if (own.numbers().back() != own.numbers()[0])
      own.unsupported("Gesso has one rate for all text encoders, and takes the first");
  }

  void schedule() {
    const Setting name = args_["lr_scheduler"];
    copy_schedule(out_, name);
    const std::string chosen = out_.value("scheduler.name");
    const Setting warmup = args_["lr_warmup_steps"];
    if (warmup.is_on()) {
      const bool share = warmup.number() < 1;
      const bool several = out_.value("distributed.nproc") > 1;
      out_.copy(share ? "scheduler.warmup_share" : "scheduler.warmup_steps", warmup);
      if (several && !share) warmup.settle(Fate::carried, "kohya divides it by the number of GPUs, and Gesso does not");
    } else if (const Setting percent = args_["lr_warmup"]; percent.is_on()) {
      out_.set("scheduler.warmup_share", percent.number() / 100, percent);
    }
    if (chosen == "cosine_with_restarts") {
      const Setting cycles = args_["lr_scheduler_num_cycles"];
      const Setting source = from_gui_ && !cycles.stated() && args_["epoch"].is_on() ? args_["epoch"] : cycles;
      out_.set("scheduler.cycles", std::max<int64_t>(1, source.integer()), source);
    }
    if (chosen == "polynomial")
      out_.set("scheduler.power", args_["lr_scheduler_power"].number(), args_["lr_scheduler_power"]);
    if (const Setting decay = args_["lr_decay_steps"]; chosen == "warmup_stable_decay" && decay.is_on()) {
      const Json length = decay.number() < 1 ? Json(1) : out_.value("train.steps");
      length.is_null() ? decay.unsupported("with a length in epochs, give scheduler.decay_share yourself")
                       : out_.set("scheduler.decay_share", decay.number() / length.get<double>(), decay);
    }
    const Setting floor = args_["lr_scheduler_min_lr_ratio"];
    if (floor.is_on() && out_.value("optimizer.lr").is_number() && matches("*min_lr warmup_stable_decay", name.word()))
      out_.set("scheduler.final_lr", floor.number() * out_.value("optimizer.lr").get<double>(), floor);
  }

  void output(bool adapts) {
    out_.copy_path("output.dir", args_["output_dir"]);
    out_.copy("output.name", args_["output_name"]);
    copy_float_type(out_, "output.dtype", args_["save_precision"]);
    if (const Setting form = args_["save_model_as"]; !adapts && matches("safetensors ckpt", form.word()))
      out_.set("output.single_file", true, form);
    const bool by_steps = args_["save_every_n_steps"].is_on();
    const Setting every = args_[by_steps ? "save_every_n_steps" : "save_every_n_epochs"];
    if (!every.is_on()) return;
    out_.set("output.save_every", by_steps ? Json(every.integer()) : Json(in_epochs(every)), every);
    if (by_steps && args_["save_every_n_epochs"].is_on())
      args_["save_every_n_epochs"].unsupported("Gesso saves at one interval, and takes save_every_n_steps");
    const Setting last = args_[by_steps ? "save_last_n_steps" : "save_last_n_epochs"];
    out_.set("output.keep_exports",
             last.is_on() ? Json(by_steps ? last.integer() / every.integer() + 1 : last.integer()) : Json("all"), last);
  }

  Import& out_;
  Keys args_;
  bool from_gui_;
  std::string script_;
  std::optional<Setting> encoder_rate_;
};

bool looks_like_prompts(const std::string& text, const fs::path& file) {
  return matches("*prompt* *sample*", file.filename()) ||
         std::ranges::any_of(std::array{" --w ", " --h ", " --n ", " --d ", " --l ", " --s "},
                             [&](const char* option) { return text.find(option) != std::string::npos; });
}

bool is_config(const Json& settings) {
  return settings.is_object() && has_any(settings,
                                         "*pretrained_model_name_or_path *network_* *train_data_dir *dataset_config "
                                         "*optimizer_type *optimizer_args");
}

/// `config` has a training script's arguments, or the GUI's fields. `command` has those of a command line, which win,
/// and `launcher` those that it gives to accelerate.
struct KohyaFiles {
  Json config, command, launcher, datasets;
  std::string script;
  fs::path prompts;  ///< for a file of them that is imported alone
};

KohyaFiles files_of(const Input& input) {
  if (!input.script.empty()) return {.command = input.flags, .launcher = input.launcher, .script = input.script};
  if (input.settings.contains("datasets")) return {.datasets = input.settings};
  return is_config(input.settings) ? KohyaFiles{.config = input.settings} : KohyaFiles{.prompts = input.file};
}

}  // namespace

bool is_kohya(const Input& input) {
  if (!input.script.empty() || input.settings.contains("datasets") || is_config(input.settings)) return true;
  return input.settings.is_null() ? looks_like_prompts(input.text, input.file)
                                  : has_any(input.settings, "prompt prompt.subset");
}

void import_kohya(Import& out, const Input& input) {
  KohyaFiles files = files_of(input);
  Keys command = out.defaults("").with(
      "", files.command.contains("config_file") ? Json{{"config_file", files.command["config_file"]}} : Json());
  if (const auto file = out.side_file(command["config_file"], "all tables")) files.config = read_settings(*file);
  if (files.command.is_object()) files.command.erase("config_file");
  Json config = without_sections(files.config);
  if (!files.prompts.empty()) config["sample_prompts"] = fs::absolute(files.prompts).string();
  const bool from_gui =
      config.contains("LoRA_type") || config.contains("max_resolution") || config.contains("additional_parameters");
  if (const Json more = config.value("additional_parameters", Json()); more.is_string())
    files.command = parse_flags(split_words(more));

  Json stated = config;
  if (files.command.is_object()) stated.update(files.command);
  stated["script"] = files.script;
  const std::string scope = from_gui ? "additional_parameters." : (config.empty() ? "" : "--");
  const Keys args = out.defaults_for_model(stated).with("", config).with(scope, files.command);
  if (args["additional_parameters"].has_value()) Import::credit("all tables", args["additional_parameters"]);
  Kohya(out, args, from_gui, files.script).convert(out.defaults("").with("accelerate.", files.launcher));
  import_kohya_objective(out, args, from_gui);
  import_kohya_datasets(out, args, std::move(files.datasets));
  import_kohya_samples(out, args, from_gui);
}

}  // namespace gesso::import
