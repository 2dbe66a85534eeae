// OneTrainer's config: the run, its output and its samples.

#include "import/onetrainer.h"

#include <cmath>

#include "import/onetrainer_versions.h"
#include "import/reading.h"
#include "import/tasks.h"
#include "util/text.h"

namespace gesso::import {
namespace {

using onetrainer::Settings;

void copy_interval(Import& out, const std::string& key, const Settings& args, const std::string& name) {
  const Setting count = args[name];
  const Setting unit = args[name + "_unit"];
  const bool always = unit.word() == "always";
  if (!unit.is_on() || (!always && count.number() <= 0)) return args.dismiss(concat(name, " ", name, "_unit"), "off");
  if (!always && !matches("step epoch", unit.word())) {
    count.not_needed("its unit is unsupported");
    return unit.unsupported("Gesso counts steps or epochs, and leaves " + key + " at its default");
  }
  const auto every = static_cast<int64_t>(always ? 1 : std::clamp(count.number(), 1.0, 1e9));
  out.set(key, unit.word() == "epoch" ? Json(counted(every, "epoch")) : Json(every), count);
  Import::credit(key, unit);
}

void import_ema(Import& out, const Settings& args) {
  const Setting ema = args["ema"];
  if (!ema.is_on()) return;
  out.copy("train.ema.decay", args["ema_decay"]);
  out.set("train.ema.place", ema.word() == "cpu" ? "host" : "device", ema);
  if (const Setting every = args["ema_update_step_interval"]; every.number() > 1) {
    every.unsupported("Gesso averages at every step; for as long a memory, set train.ema.decay to " +
                      with_digits(std::pow(args["ema_decay"].number(), 1 / every.number()), 6));
  }
}

void import_run(Import& out, const Settings& args) {
  out.copy("train.epochs", args["epochs"]);
  out.copy("train.batch_size", args["batch_size"]);
  out.copy("train.accumulation", args["gradient_accumulation_steps"]);
  const Setting clip = args["clip_grad_norm"];
  out.set("train.max_grad_norm", std::isinf(clip.number()) ? 0 : clip.number(), clip);
  copy_float_type(out, "train.precision", args["train_dtype"]);
  if (args["compile"].flag()) out.set("compile.name", "auto", args["compile"]);
  import_ema(out, args);
  if (args["multi_gpu"].flag() && args["device_indexes"].has_value()) {
    out.set("distributed.nproc", args["device_indexes"].numbers().size(), args["device_indexes"]);
    Import::credit("distributed.nproc", args["multi_gpu"]);
  }
}

void import_folder(Import& out, const Settings& args) {
  const auto last_part = [](const std::string& path) {
    const std::vector<std::string> parts = split(portable_path(path), "/");
    return fs::path(parts.empty() || matches(". .. ?:", parts.back()) ? "" : parts.back());
  };
  const Setting destination = args["output_model_destination"];
  const fs::path file = last_part(destination.text());
  const std::string name = matches("*.safetensors *.ckpt", file) ? file.stem() : file;
  name.empty() ? destination.not_needed("exports go to the run folder")
               : out.set("output.name", name, destination, "exports go to the run folder");
  const Setting workspace = args["workspace_dir"];
  if (!workspace.stated()) return;
  out.copy_path("output.dir", workspace);
  // Many jobs share a workspace, and a run folder holds one.
  if (!name.empty() && last_part(workspace.text()) != name)
    out.set("output.dir", (fs::path(out.value("output.dir").get<std::string>()) / name).string(), workspace);
}

void import_output(Import& out, const Settings& args) {
  import_folder(out, args);
  copy_float_type(out, "output.dtype", args["output_dtype"]);
  if (const Setting form = args["output_model_format"];
      out.value("adapter.name") == "none" && form.word() != "diffusers")
    out.set("output.single_file", true, form);
  copy_interval(out, "output.export_every", args, "save_every");
  if (args["backup_after_unit"].stated()) copy_interval(out, "output.save_every", args, "backup_after");
  if (args["rolling_backup"].flag()) out.copy_if_on("output.keep", args["rolling_backup_count"]);
}

/// Concepts and samples are in the config, or else in a file beside it.
Json listed(Import& out, const Settings& args, const std::string& key, const std::string& file_key,
            const std::string& target) {
  const Setting list = args[key];
  if (list.has_value()) {
    if (!list.key().value.is_array()) list.reject("a list");
    Import::credit(target, list);
    args[file_key].not_needed("the config holds " + key + " itself");
    return list.key().value;
  }
  const Setting name = args[file_key];
  const auto file = name.stated() || out.find(name.text()) ? out.side_file(name, target) : std::nullopt;
  Json entries = file ? read_settings(*file) : Json::array();
  if (!entries.is_array()) fail(file->string(), " should hold a list of ", key, ". Save it again from OneTrainer.");
  return entries;
}

void add_sample(Import& out, const Keys& keys) {
  std::vector used{keys["prompt"]};
  const auto within = [&](const char* name, double least, double most) {
    const Setting setting = keys[name];
    if (!setting.has_value()) return false;
    used.push_back(setting);
    if (setting.number() >= least && setting.number() <= most) return true;
    setting.unsupported("it is out of Gesso's range, so the default is used");
    return false;
  };
  Json prompt{{"prompt", keys["prompt"].text()}};
  if (within("seed", 0, 9e18)) prompt["seed"] = keys["seed"].integer();
  if (within("width", 16, 8192) && within("height", 16, 8192))
    prompt["size"] = sample_size(out, keys["width"].number(), keys["height"].number());
  if (within("diffusion_steps", 1, 1000)) prompt["steps"] = keys["diffusion_steps"].integer();
  if (within("cfg_scale", 0, 100)) prompt["guidance"] = keys["cfg_scale"].number();
  if (const Setting negative = keys["negative_prompt"]; negative.has_value())
    prompt["negative"] = used.emplace_back(negative).text();
  if (const Setting sampler = keys["noise_scheduler"]; sampler.has_value() && sampler_for(out, sampler) != "auto")
    prompt["sampler"] = sampler_for(out, used.emplace_back(sampler));
  const Setting image = keys["base_image_path"], mask = keys["mask_image_path"];
  if (out.model().contains("inpaints") && keys["sample_inpainting"].flag() && image.has_value() && mask.has_value()) {
    add_sample_images(out, prompt, image);
    prompt["mask"] = sample_image(out, used.emplace_back(mask).text());
    used.push_back(keys["sample_inpainting"]);
  }
  out.add_prompt(prompt, used);
  keys.dismiss_own("text_encoder_* *_attention_mask force_last_timestep", "OneTrainer takes it from the config");
}

/// What is wrong with a sample costs that sample, and never the import.
void import_samples(Import& out, const Settings& args) {
  const Setting source = args[args["samples"].has_value() ? "samples" : "sample_definition_file_name"];
  Json samples;
  try {
    samples = listed(out, args, "samples", "sample_definition_file_name", "sample.prompts");
  } catch (const Error& error) {
    source.unsupported(concat("no samples are drawn: ", error.what()));
  }
  for (int64_t index = 0; const Json& entry : samples) {
    const std::string scope = concat("samples.", index++, ".");
    if (!entry.is_object()) source.unsupported("an entry that is not a table is left out");
    const Keys keys = out.defaults("sample_defaults").with(scope, entry.is_object() ? entry : Json());
    try {
      entry.is_object() && keys["enabled"].flag() && args["sample_after_unit"].is_on()
          ? add_sample(out, keys)
          : keys.dismiss_own("*", "this sample is not drawn");
    } catch (const Error& error) {
      for (const Setting& setting : keys.own()) setting.unsupported(concat("this sample is left out: ", error.what()));
    }
  }
  out.value("sample.prompts").is_null() ? args.dismiss("sample_after* sample_skip_first", "no samples are drawn")
                                        : copy_interval(out, "sample.every", args, "sample_after");
}

/// For an epoch that holds `joined` of OneTrainer's.
void join_epochs(Import& out, const Settings& args, int64_t joined) {
  if (joined == 1) return;
  for (const auto& [key, name] : {std::pair("train.epochs", "epochs"),
                                  {"output.export_every", "save_every"},
                                  {"output.save_every", "backup_after"},
                                  {"sample.every", "sample_after"}}) {
    const Setting stated = args[name];
    const bool is_length = std::string_view(name) == "epochs";
    if (!is_length && !out.value(key).is_string()) continue;
    const double exact = std::min(stated.number(), 1e15) / static_cast<double>(joined);
    const int64_t epochs = std::max(1LL, std::llround(exact));
    const std::string remark = concat("with all resolutions, an epoch is ", joined, " of OneTrainer's");
    out.set(key, is_length ? Json(epochs) : Json(counted(epochs, "epoch")), stated, remark);
    if (is_length && static_cast<double>(epochs) != exact)
      stated.unsupported(concat(remark, ", so the run is as long as ", epochs * joined, " of those"));
  }
}

}  // namespace

bool is_onetrainer(const Input& input) {
  return input.settings.is_object() && has_any(input.settings, "__version training_method base_model_name");
}

void import_onetrainer(Import& out, const Input& input) {
  // "#.json" is the window's last state.
  const std::string name = input.file.filename();
  Json migrated = onetrainer::migrate_config(input.settings, name.starts_with('#') && name != "#.json");
  Json& stated = migrated["values"];
  for (const char* key : {"clip_grad_norm", "embedding.token_count"}) {
    if (stated.value(key, Json(1)).is_null()) stated[key] = 0;
  }
  onetrainer::refuse_others(out, stated);

  Settings args(out.defaults_for_model(stated), "", migrated);
  const onetrainer::Rates rates = import_model(out, args);
  import_run(out, args);
  import_output(out, args);
  import_rates(out, args, rates);
  import_objective(out, args);
  import_samples(out, args);
  join_epochs(out, args, import_concepts(out, args, listed(out, args, "concepts", "concept_file_name", "data")));
  args.dismiss("__version", "only for OneTrainer's own window and files");
  // Not in the rules, which would take the transformer's keys in an old file for these.
  args.dismiss("prior.*", "for a part that this run does not have or train");
  args.settle_renamed(out);
}

}  // namespace gesso::import
