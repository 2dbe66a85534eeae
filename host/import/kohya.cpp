// kohya's sd-scripts and its GUI: their files, the model's parts, the length and the output.

#include "import/kohya.h"

#include "hub/repository.h"
#include "import/command.h"
#include "import/reading.h"
#include "import/shell_words.h"
#include "util/text.h"

namespace gesso::import {
namespace {

void import_parts(Import& out, const Keys& args, bool is_sure) {
  const Setting path = args["pretrained_model_name_or_path"];
  out.copy_path("model.path", path);
  if (!is_sure) {
    const std::string guess =
        concat("neither a script nor the model's files or name says which model this is, so it was read as ",
               out.model()["name"].get<std::string>());
    path.has_value() ? path.settle(Fate::carried, guess) : out.point_out(guess);
  }
  const Json parts = out.model()["parts"];
  for (const auto& [part, keys] : parts.items()) out.copy_path("model." + part, args[keys]);
  if (const Setting tokens = kohya_argument(out, args, out.model()["tokens"]); tokens.is_on())
    out.set("model.max_tokens", tokens.integer() == 75 ? 77 : tokens.integer(), tokens);
  if (const Setting skip = args["clip_skip"]; kohya_reads(out, "clip_skip") && skip.is_on())
    out.set("model.clip_skip", skip.integer(), skip);
}

void import_length(Import& out, const Keys& args) {
  const Setting epochs = args["max_train_epochs"];
  const Setting steps = args["max_train_steps"];
  const Setting gui_epochs = args["epoch"];
  if (epochs.is_on()) {
    out.copy("train.epochs", epochs);
    steps.not_needed("max_train_epochs takes its place");
  } else if (!(steps.stated() && steps.is_on()) && gui_epochs.is_on()) {
    out.set("train.epochs", gui_epochs.integer(), gui_epochs,
            "only the GUI reads it; the script alone stops at 1600 steps");
  } else {
    out.set("train.steps", steps.is_on() ? steps.integer() : 1600, steps);
  }
}

void import_run(Import& out, const KohyaJob& job, const Keys& launcher) {
  const Keys& args = job.args;
  out.copy("train.batch_size", args["train_batch_size"]);
  out.copy_if_on("train.accumulation", args["gradient_accumulation_steps"]);
  out.copy("train.seed", args["seed"]);
  out.copy("train.max_grad_norm", args["max_grad_norm"]);
  const Setting precision = args["mixed_precision"];
  copy_float_type(
      out, "train.precision",
      precision.stated() || !launcher["mixed_precision"].stated() ? precision : launcher["mixed_precision"]);
  launcher["mixed_precision"].not_needed("the script's own takes its place");

  const Setting ranks = (job.from_gui ? args : launcher)["num_processes"];
  if (!job.from_gui || args["multi_gpu"].flag()) out.copy_if_on("distributed.nproc", ranks);
  ranks.not_needed("multi_gpu is off");
  for (const Setting& fp8 : {args["fp8_base"], args["fp8_base_unet"]}) {
    if (fp8.flag() && job.method == KohyaJob::adapter && kohya_reads(out, "fp8_base"))
      out.set("memory.quantize", "fp8", fp8);
  }
}

void import_output(Import& out, const KohyaJob& job) {
  const Setting folder = job.args["output_dir"];
  const Setting name = job.args["output_name"];
  out.copy_path("output.dir", folder);
  out.copy("output.name", name);
  // Many jobs share an output_dir, but fluxgym makes one of the job's name.
  if (const Json written = out.value("output.dir"); written.is_string() && name.has_value()) {
    const fs::path parent = written.get<std::string>();
    if (parent.filename() != name.text())
      out.set("output.dir", (parent / name.text()).string(), folder, "each job has a folder of its own there");
  }
  copy_no_metadata(out, job.args["no_metadata"]);
  copy_float_type(out, "output.dtype", job.args["save_precision"]);
  if (const Setting form = job.args["save_model_as"];
      job.method == KohyaJob::whole_model && matches("safetensors ckpt", form.word()))
    out.set("output.single_file", true, form);
}

void import_saves(Import& out, const Keys& args) {
  const Setting steps = args["save_every_n_steps"];
  const Setting epochs = args["save_every_n_epochs"];
  const Setting last_steps = args["save_last_n_steps"];
  const Setting last_epochs = args["save_last_n_epochs"];
  if (steps.is_on() && epochs.is_on()) {
    out.set("output.save_every", concat(counted(steps.integer(), "step"), ", ", in_epochs(epochs)), steps);
    Import::credit("output.save_every", epochs);
    out.set("output.keep_exports", "all", steps);
    for (const Setting& last : {last_steps, last_epochs}) {
      if (last.is_on()) last.unsupported("Gesso has one limit for the saves by steps and by epochs, and keeps all");
    }
  } else if (steps.is_on()) {
    out.copy("output.save_every", steps);
    out.set("output.keep_exports",
            last_steps.is_on() ? Json(last_steps.integer() / std::max<int64_t>(1, steps.integer()) + 1) : Json("all"),
            last_steps);
  } else if (epochs.is_on()) {
    out.set("output.save_every", in_epochs(epochs), epochs);
    out.set("output.keep_exports", last_epochs.is_on() ? Json(last_epochs.integer()) : Json("all"), last_epochs);
  }
}

void import_hub(Import& out, const Keys& args) {
  const Setting repository = args["huggingface_repo_id"];
  if (!repository.has_value()) return;
  if (const Setting type = args["huggingface_repo_type"]; type.has_value() && type.word() != "model")
    return repository.unsupported("Gesso pushes only to a model's repository, and pushes nothing");
  if (!is_hub_id(repository.text()))
    return repository.unsupported("Gesso needs owner/name as output.hub.repo, and pushes nothing");
  out.copy("output.hub.repo", repository);
  const Setting folder = args["huggingface_path_in_repo"];
  if (const auto parts = split(folder.text(), "/\\"); !parts.empty())
    out.set("output.hub.folder", join(parts, "/"), folder);
  const Setting visibility = args["huggingface_repo_visibility"];
  out.set("output.hub.private", visibility.text() != "public", visibility);
}

/// Older versions of the GUI have a box in place of log_with.
void import_wandb(Import& out, const KohyaJob& job) {
  const bool dreambooth = job.method == KohyaJob::whole_model && out.model_shows("dreambooth");
  const char* usual = std::array{"network_train", "finetuning", "textual_inversion", "controlnet_train"}.at(job.method);
  copy_wandb(out, job.args["log_with use_wandb"], job.args["log_tracker_name"], dreambooth ? "dreambooth" : usual);
}

bool looks_like_prompts(const std::string& text, const fs::path& file) {
  const auto is_script = [](const std::string& word) { return word.ends_with(".py"); };
  if (matches(".sh .bat .cmd .ps1 .py .yaml .yml", file.extension()) ||
      std::ranges::any_of(split(text, " \t\n\"'"), is_script))
    return false;
  return matches("*prompt* *sample*", file.filename()) ||
         std::ranges::any_of(std::array{" --w ", " --h ", " --n ", " --d ", " --l ", " --s "},
                             [&](const char* option) { return text.find(option) != std::string::npos; });
}

bool is_config(const Json& settings) {
  return settings.is_object() && has_any(settings,
                                         "*pretrained_model_name_or_path *network_* *train_data_dir *dataset_config "
                                         "*optimizer_type *optimizer_args max_resolution");
}

bool has_datasets(const Json& settings) {
  return settings.contains("datasets") && has_any(settings["datasets"], "subsets");
}

/// `config` has a training script's arguments, or the GUI's fields. `command` has those of a command line, which win.
struct KohyaFiles {
  Json config, command, datasets;
  bool is_partial = false;  ///< a file of datasets or prompts, which says nothing of the training
};

KohyaFiles files_of_command(Import& out, Json command) {
  if (!command.contains("config_file")) return {.command = std::move(command)};
  const Setting named = out.defaults("").with("", {{"config_file", command["config_file"]}})["config_file"];
  command.erase("config_file");
  // The scripts add the extension to a name without it.
  if (named.has_value() && !fs::path(named.text()).has_extension() && !out.find(named.text()))
    named.key().value = named.text() + ".toml";
  const auto file = out.side_file(named, "all tables");
  return {.config = file ? without_sections(out, read_settings(*file)) : Json(), .command = std::move(command)};
}

KohyaFiles files_of(Import& out, const Input& input) {
  if (!input.script.empty()) return files_of_command(out, input.flags);
  Json config = input.settings;
  Json datasets;
  if (has_datasets(config)) {
    for (const char* key : {"general", "datasets"}) {
      if (config.contains(key)) datasets[key] = config[key];
      config.erase(key);
    }
  } else if (!is_config(config)) {
    return {.config = {{"sample_prompts", fs::absolute(input.file).string()}}, .is_partial = true};
  }
  return {.config = without_sections(out, config), .datasets = std::move(datasets), .is_partial = !is_config(config)};
}

/// Takes out of the GUI's fields those that it does not pass to this model's script.
void drop_unpassed_fields(Import& out, Json& fields) {
  Json unpassed = Json::object();
  for (const auto& [name, value] : fields.items()) {
    if (matches(out.model().value("gui_ignores", ""), name)) unpassed[name] = value;
  }
  for (const auto& entry : unpassed.items()) fields.erase(entry.key());
  out.defaults("").with("", unpassed).dismiss_own("*", "the GUI does not pass it on for this model");
}

KohyaJob::Method method_of(const Import& out, const Keys& args, const std::string& script) {
  if (out.job_shows(out.rules()["methods"]["inversion"])) return KohyaJob::inversion;
  if (out.job_shows(out.rules()["methods"]["controlnet"])) return KohyaJob::controlnet;
  const bool adapts = script.empty()
                          ? args["network_module LoRA_type"].has_value() || args["network_dim"].stated() ||
                                args["network_alpha"].stated() || args["network_weights network_args"].has_value()
                          : matches("*network*", script);
  return adapts ? KohyaJob::adapter : KohyaJob::whole_model;
}

void import_inpainting(Import& out, const Keys& args) {
  const Setting choice = args["train_inpainting"];
  if (out.job_shows(out.rules()["methods"]["inpainting_model"])) {
    out.amend_model("inpaints", true);
    if (!choice.flag()) return;
    Import::credit("model.path", choice);
    choice.settle(Fate::carried, "Gesso draws random masks of its own shapes");
  } else if (kohya_reads(out, "train_inpainting") && choice.flag()) {
    out.amend_model("inpaints", true);
    choice.unsupported("Gesso inpaints only if model.path is an inpainting model, and widens no other for it");
  }
}

}  // namespace

bool kohya_reads(const Import& out, const std::string& name) { return !matches(out.model()["ignores"], name); }

Setting kohya_argument(const Import& out, const Keys& args, const std::string& name) {
  const std::string prefix = out.model().value("gui_prefix", "");
  return args[prefix.empty() ? name : concat(prefix, name, " ", name)];
}

Keys inner_keys(const Keys& outer, const Setting& list, const std::string& target) {
  if (list.has_value()) Import::credit(target, list);
  return outer.with(list.key().name + ".", list.has_value() ? parse_assignments(list.key().value) : Json());
}

bool is_kohya(const Input& input) {
  if (!input.script.empty()) return is_kohya_script(input.script);
  if (has_datasets(input.settings) || is_config(input.settings)) return true;
  return input.settings.is_null() ? looks_like_prompts(input.text, input.file)
                                  : has_any(input.settings, "prompt prompt.subset");
}

void import_kohya(Import& out, const Input& input) {
  auto [config, command, datasets, is_partial] = files_of(out, input);
  const bool from_gui = input.script.empty() && has_any(config, "LoRA_type max_resolution additional_parameters");
  if (from_gui && config.value("additional_parameters", Json()).is_string())
    command = parse_flags(split_words(config["additional_parameters"]));

  Json stated = config.is_object() ? config : Json::object();
  if (command.is_object()) stated.update(command);
  stated["script"] = input.script;
  const bool is_sure = identify_kohya_model(out, stated, input.file);
  if (from_gui) drop_unpassed_fields(out, config);

  const std::string scope = from_gui ? "additional_parameters." : (config.empty() ? "" : "--");
  const Keys args = out.defaults_for_model(stated).with("", config).with(scope, command);
  if (from_gui && args["additional_parameters"].has_value())
    Import::credit("all tables", args["additional_parameters"]);
  const KohyaJob job{.args = args, .from_gui = from_gui, .method = method_of(out, args, input.script)};
  import_length(out, args);
  if (is_partial) {
    out.point_out("This file has no training settings, so the adapter and its rate are Gesso's defaults");
  } else {
    import_parts(out, args, is_sure);
    import_inpainting(out, args);
    const Keys network = import_kohya_adapter(out, job);
    import_run(out, job, out.defaults("").with("accelerate.", input.launcher));
    import_kohya_rates(out, job, network);
    import_output(out, job);
    import_saves(out, args);
    import_hub(out, args);
    import_wandb(out, job);
    import_kohya_objective(out, job);
  }
  import_kohya_datasets(out, job, std::move(datasets));
  import_kohya_samples(out, job);
}

}  // namespace gesso::import
