// musubi-tuner: the model, the adapter, the length, the rates and the output.

#include "import/musubi.h"

#include "import/command.h"
#include "import/reading.h"
#include "import/tasks.h"
#include "util/text.h"

namespace gesso::import {
namespace {

void import_version(Import& out, const Setting& version) {
  const std::string versions = out.model()["versions"];
  if (!matches(versions, version.word())) version.reject("one of " + join(split(versions, " ")));
  matches(out.model().value("distilled", ""), version.word()) ? out.set("model.distilled", true, version)
                                                              : version.not_needed("read from the model's file");
}

void import_model(Import& out, const Keys& args) {
  out.copy_path("model.path", args["dit"]);
  for (const auto& [part, name] : out.model()["parts"].items()) {
    const Setting file = args[name];
    if (const fs::path path = portable_path(file.text()); matches("*00001-of-*", path.filename())) {
      file.key().value = path.has_parent_path() ? path.parent_path().string() : ".";
      file.settle(Fate::carried, "Gesso reads shards by their folder, which must hold their index too");
    }
    out.copy_path("model." + part, file);
  }
  out.copy("model.max_tokens",
           out.defaults("").with_defaults("", out.model().value("fixed", Json()))["tokenizer_max_length"]);
  if (out.model().contains("versions")) import_version(out, args["model_version"]);
  copy_fixed(out, args["model_version"].stated() ? args["model_version"] : args["edit_plus edit"]);
  if (const Setting fp8 = args["fp8_base"]; fp8.flag() && !out.model_shows("whole")) {
    out.set("memory.quantize", "fp8", fp8);
    if (args["fp8_scaled"].flag()) Import::credit("memory.quantize", args["fp8_scaled"]);
  }
}

/// For keys such as optimizer_args, which hold more keys.
Keys with_assignments(const Keys& outer, const Setting& list, const std::string& target) {
  if (!list.has_value()) return outer;
  Import::credit(target, list);
  return outer.with(list.key().name + ".", parse_assignments(list.key().value));
}

std::string adapter_kind(Import& out, const Setting& module, const Keys& network) {
  const Setting choice = matches("lycoris*", module.word()) && network["algo"].has_value() ? network["algo"] : module;
  for (const auto& [kind, spellings] : out.rules()["adapters"].items()) {
    const bool is_own = kind == "lora" && matches(out.model()["lora"], choice.word());
    if (!is_own && !matches(spellings, choice.word())) continue;
    const bool dora = kind == "lora" && matches("lycoris*", module.word()) && network["dora_wd"].flag();
    out.set("adapter.name", dora ? "dora" : kind, module);
    Import::credit("adapter.name", dora ? network["dora_wd"] : module);
    Import::credit("adapter.name", choice);
    return out.value("adapter.name");
  }
  fail("It trains ", choice.text().substr(0, 200), " (", choice.key().label(), "), and for ",
       out.model()["name"].get<std::string>(), " Gesso has LoRA, DoRA, LoHa and LoKr. Choose one of those.");
}

void import_helper(Import& out, const Keys& args) {
  const Setting file = args["base_weights"];
  const Setting strength = args["base_weights_multiplier"];
  if (texts_of(file).size() != 1 || (strength.has_value() && strength.numbers()[0] != 1)) return;
  if (!out.model_shows("turbo") && !matches(out.rules()["helpers"], file.text())) return;
  out.copy_path("adapter.helper", file);
  file.settle(Fate::carried, "it is off in Gesso's samples, where the script leaves it on");
  strength.not_needed("at a value that changes nothing");
}

void import_adapter(Import& out, const Keys& args, const Keys& network) {
  const std::string kind = adapter_kind(out, args["network_module"], network);
  if (out.model().contains("targets")) out.set("adapter.targets", out.model()["targets"], args["network_module"]);
  const Setting rank = args["network_dim"];
  const Setting alpha = args["network_alpha"];
  // A huge rank is how users ask a LoKr for whole matrices.
  out.set("adapter.rank", kind == "lokr" && rank.integer() > 4096 ? 4096 : rank.integer(), rank);
  alpha.is_on() ? out.copy("adapter.alpha", alpha) : out.set("adapter.alpha", "auto", alpha);
  out.copy_path("adapter.init_from", args["network_weights"]);
  import_helper(out, args);
  kind == "lokr" && network["factor"].number() > 0 ? out.copy("adapter.factor", network["factor"])
                                                   : network["factor"].not_needed("only a LoKr's, above 0, counts");
  if (!matches("lokr loha", kind)) out.copy_if_on("adapter.dropout", args["network_dropout"]);
  if (kind != "lora") return;
  out.copy_if_on("adapter.max_norm", args["scale_weight_norms"]);
  for (const std::string name : {"rank_dropout", "module_dropout"}) out.copy_if_on("adapter." + name, network[name]);
}

/// The script saves the denoiser alone, in the type that it trained.
void import_whole_model(Import& out, const Keys& args) {
  const Setting half = args["full_bf16"];
  const Setting adapter = out.defaults("")["network_module"];
  out.set("adapter.name", "none", adapter);
  out.set("output.single_file", true, adapter);
  if (half.flag()) out.set("train.weights", "bf16", half);
  out.set("output.dtype", half.flag() ? "bf16" : "fp32", half);
  args.dismiss("network_* fp8_base fp8_scaled scale_weight_norms base_weights* save_precision",
               "the script that trains a whole model does not read it");
}

void import_run(Import& out, const Keys& args) {
  const bool by_epochs = args["max_train_epochs"].has_value();
  out.copy(by_epochs ? "train.epochs" : "train.steps", args["max_train_epochs max_train_steps"]);
  if (by_epochs) args["max_train_steps"].not_needed("max_train_epochs takes its place");
  out.copy("train.accumulation", args["gradient_accumulation_steps"]);
  out.copy("train.max_grad_norm", args["max_grad_norm"]);
  out.copy("train.seed", args["seed"]);
}

/// A number of steps, or a share of the run: below 1, or as "10%".
double steps_or_share(const Setting& length) {
  const std::string text = length.text();
  if (!text.ends_with('%')) return length.number();
  SourceKey percent{.name = length.key().label(), .value = text.substr(0, text.size() - 1)};
  return Setting(percent).number() / 100;
}

bool is_share(const Setting& length) { return length.text().ends_with('%') || length.number() < 1; }

void import_schedule(Import& out, const Keys& args) {
  const Setting name = args["lr_scheduler"];
  const Json rate = out.value("optimizer.lr");
  if (rate.is_null() || matches(out.rules()["without_schedule"], args["optimizer_type"].word()))
    return args.dismiss("lr_*", "the script gives this optimizer no schedule");
  copy_schedule(out, name);
  if (const Setting warmup = args["lr_warmup_steps"]; warmup.is_on() && is_share(warmup)) {
    out.set("scheduler.warmup_share", steps_or_share(warmup), warmup);
  } else if (warmup.is_on()) {
    out.copy("scheduler.warmup_steps", warmup);
    if (out.value("distributed.nproc") > 1)
      warmup.settle(Fate::carried, "the script divides it by the number of GPUs, and Gesso does not");
  }
  const Setting cycles = args["lr_scheduler_num_cycles"];
  const Setting floor = args["lr_scheduler_min_lr_ratio"];
  if (name.word() == "cosine_with_restarts") out.set("scheduler.cycles", cycles.integer(), cycles);
  if (name.word() == "polynomial") {
    out.set("scheduler.power", args["lr_scheduler_power"].number(), args["lr_scheduler_power"]);
    out.set("scheduler.final_lr", std::min(rate, out.rules()["polynomial_end"]), name);
  }
  if (!matches("cosine_with_min_lr warmup_stable_decay rex", name.word())) return;
  if (floor.has_value()) out.set("scheduler.final_lr", floor.number() * rate.get<double>(), floor);
  if (name.word() != "rex" && cycles.number() != 1) cycles.unsupported("Gesso's rate falls once under this schedule");
  if (name.word() != "warmup_stable_decay") return;
  const Setting decay = args["lr_decay_steps"];
  const Json whole = is_share(decay) ? Json(1) : out.value("train.steps");
  if (whole.is_null()) return decay.unsupported("the length is in epochs, so set scheduler.decay_share yourself");
  out.set("scheduler.decay_share", steps_or_share(decay) / whole.get<double>(), decay);
}

void import_saves(Import& out, const Keys& args) {
  const Setting steps = args["save_every_n_steps"];
  const Setting epochs = args["save_every_n_epochs"];
  const Setting last_steps = args["save_last_n_steps"];
  const Setting last_epochs = args["save_last_n_epochs"];
  if (!copy_intervals(out, "output.save_every", steps, epochs)) return;
  if (steps.is_on() && epochs.is_on()) {
    for (const Setting& last : {last_steps, last_epochs}) {
      if (last.has_value()) last.unsupported("with two intervals Gesso keeps all exports; see output.keep_exports");
    }
  } else if (steps.is_on() && last_steps.has_value()) {
    out.set("output.keep_exports", last_steps.integer() / steps.integer() + 1, last_steps);
  } else if (epochs.is_on()) {
    out.copy_if_on("output.keep_exports", last_epochs);
  }
}

void import_output(Import& out, const Keys& args) {
  const Setting folder = args["output_dir"];
  const Setting name = args["output_name"];
  out.copy("output.name", name);
  // Many jobs share one output_dir there, and a run folder belongs to one.
  if (folder.has_value() && name.has_value()) {
    folder.key().value = portable_path(folder.text()) + "/" + name.text();
    Import::credit("output.dir", name);
  }
  out.copy_path("output.dir", folder);
  if (!out.model_shows("whole")) copy_float_type(out, "output.dtype", args["save_precision"]);
  copy_no_metadata(out, args["no_metadata"]);
  import_saves(out, args);
  const Setting repository = args["huggingface_repo_id"];
  if (!repository.has_value()) return args.dismiss("huggingface_*", "huggingface_repo_id is not set");
  if (repository.text().find('/') == std::string::npos)
    return repository.unsupported("nothing is pushed until output.hub.repo names it with its owner, as owner/name");
  out.copy("output.hub.repo", repository);
  if (const Setting inside = args["huggingface_path_in_repo"]; inside.has_value())
    out.set("output.hub.folder", join(split(inside.text(), "/"), "/"), inside);
  const Setting visibility = args["huggingface_repo_visibility"];
  out.set("output.hub.private", visibility.text() != "public", visibility);
}

bool is_dataset_file(const Json& settings) {
  return settings.is_object() && settings.contains("datasets") &&
         has_any(settings["datasets"], "image_directory video_directory *_jsonl_file cache_directory");
}

/// Moves --config_file out of the flags, and reads it.
Json take_config_file(Import& out, Json& flags) {
  if (!flags.contains("config_file")) return nullptr;
  const Setting file = out.defaults("").with("", {{"config_file", flags["config_file"]}})["config_file"];
  flags.erase("config_file");
  if (file.has_value() && !file.text().ends_with(".toml")) file.key().value = file.text() + ".toml";
  const auto found = out.side_file(file, "all tables");
  return found ? read_settings(*found) : Json();
}

}  // namespace

bool copy_intervals(Import& out, const std::string& key, const Setting& steps, const Setting& epochs) {
  if (!epochs.is_on()) {
    out.copy_if_on(key, steps);
    return steps.is_on();
  }
  out.set(key, (steps.is_on() ? counted(steps.integer(), "step") + ", " : "") + in_epochs(epochs), epochs);
  if (steps.is_on()) Import::credit(key, steps);
  return true;
}

bool is_musubi(const Input& input) {
  if (is_dataset_file(input.settings)) return true;
  const Json rules = Import::rules_of("musubi-tuner");
  if (!input.script.empty() && !model_of_script(rules, input.script).is_null()) return true;
  const Json stated = dotted(input.script.empty() ? input.settings : input.flags);
  if (!stated.is_object()) return false;
  for (const auto& entry : stated.items()) {
    const std::string name = entry.key().substr(entry.key().find('.') + 1);
    if (entry.value().is_string() && matches(rules["claims"], concat(name, "=", entry.value().get<std::string>())))
      return true;
  }
  return false;
}

void import_musubi(Import& out, const Input& input) {
  if (is_dataset_file(input.settings)) {
    out.defaults_for_model({{"datasets", true}});
    return import_musubi_datasets(out, out.defaults("dataset_defaults"), input.settings);
  }
  const Json script = model_of_script(out.rules(), input.script);
  if (!input.script.empty() && script.is_null()) {
    fail("It runs ", input.script, ", which has the flags of musubi-tuner's scripts, but is none that Gesso knows. ",
         "If it is a renamed copy of one, put the original name in the command.");
  }
  if (script.contains("refusal")) out.defaults_for_model({{"script", input.script}});
  Json flags = Json::object();
  if (!script.is_null())
    flags =
        with_full_names(input.flags, concat(out.rules()["flags"].get<std::string>(), " ", script.value("flags", "")));
  const Json config = without_sections(out, input.script.empty() ? input.settings : take_config_file(out, flags));

  Json stated = config;
  stated.update(flags);
  stated["script"] = input.script;
  if (const Json dit = stated.value("dit", Json()); dit.is_string())
    stated["file"] = fs::path(portable_path(dit)).filename().string();
  const Keys args = out.defaults_for_model(stated)
                        .with_defaults("", out.rules()["dataset_defaults"])
                        .with("", config)
                        .with(config.empty() ? "" : "--", flags);
  import_model(out, args);
  const bool whole = out.model_shows("whole");
  const Keys network = whole ? out.defaults("") : with_assignments(out.defaults(""), args["network_args"], "adapter");
  whole ? import_whole_model(out, args) : import_adapter(out, args, network);
  import_launch(out, args, input.launcher);
  import_run(out, args);
  out.set_optimizer(args["optimizer_type"], args["learning_rate"],
                    [&](const Keys& own) { return with_assignments(own, args["optimizer_args"], "optimizer"); });
  copy_lr_ratio(out, network["loraplus_lr_ratio"]);
  import_schedule(out, args);
  import_musubi_timesteps(out, args);
  if (const auto file = out.side_file(args["dataset_config"], "data"))
    import_musubi_datasets(out, args, read_settings(*file));
  import_musubi_samples(out, args);
  import_output(out, args);
  copy_wandb(out, args["log_with"], args["log_tracker_name"], whole ? "fine-tuning" : "network_train");
}

}  // namespace gesso::import
