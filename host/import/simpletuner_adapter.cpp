// What SimpleTuner trains: all weights, PEFT's adapter, or the one in LyCORIS's file.

#include <set>

#include "import/reading.h"
#include "import/simpletuner.h"
#include "import/tasks.h"
#include "util/text.h"

namespace gesso::import {
namespace {

/// LoKr's second matrix is whole at this rank.
constexpr int64_t highest_rank = 4096;

/// LyCORIS takes the classes in target_module and those in module_algo_map, and without the former every layer.
void import_classes(Import& out, const Keys& keys, const Json& preset) {
  const Setting modules = keys["apply_preset.target_module"];
  if (!modules.key().stated) return out.set("adapter.targets", Json::array({"all"}), keys["algo"]);
  if (!modules.key().value.is_array()) modules.reject("a list of classes");
  auto classes = modules.key().value.get<std::vector<std::string>>();
  const Json options = preset.value("module_algo_map", Json());
  for (const auto& entry : options.items()) classes.push_back(entry.key());

  const Json& known = out.model()["classes"];
  std::vector<std::string> targets;
  std::set<std::string> unknown;
  for (const std::string& name : classes) {
    if (!known.contains(name)) unknown.insert(name);
    for (const std::string& target : split(known.value(name, ""), " ")) {
      if (std::ranges::count(targets, target) == 0) targets.push_back(target);
    }
  }
  out.set("adapter.targets", targets.empty() ? std::vector<std::string>{"default"} : targets, modules);
  if (!unknown.empty())
    modules.unsupported(concat("Gesso knows no layers of ", join_some({unknown.begin(), unknown.end()}, 5),
                               " in this model; set adapter.targets"));
}

/// Each class may have a factor of its own, and Gesso has one for all.
void import_factor(Import& out, const Keys& keys) {
  std::vector<Setting> own = keys.own();
  std::erase_if(own, [](const Setting& one) { return !matches("*.module_algo_map.*.factor", one.key().name); });
  const Json classes = keys["apply_preset.target_module"].key().value;
  const bool all_have_one = !own.empty() && classes.is_array() && std::ranges::all_of(classes, [&](const Json& name) {
    return keys[concat("apply_preset.module_algo_map.", name.get<std::string>(), ".factor")].has_value();
  });
  const Setting factor = all_have_one ? own[0] : keys["factor"];
  factor.number() > 0 ? out.copy("adapter.factor", factor) : out.set("adapter.factor", "auto", factor);
  keys["factor"].not_needed("each class has a factor of its own");
  for (const Setting& one : own) {
    one.number() == factor.number() ? Import::credit("adapter.factor", one)
                                    : one.unsupported("Gesso has one adapter.factor for all layers");
  }
}

/// Without target_module, LyCORIS takes them too.
void import_convolutions(Import& out, const Keys& keys) {
  if (out.model().value("flows", true)) return keys.dismiss_own("conv_*", "this model has no convolutions");
  const Setting modules = keys["apply_preset.target_module"];
  const bool adapted = !modules.key().stated || std::ranges::any_of(texts_of(modules), [](const std::string& name) {
    return matches("ResnetBlock2D *sample2D", name);
  });
  const Setting alpha =
      keys["conv_alpha"].is_on() || !keys["conv_dim"].is_on() ? keys["conv_alpha"] : keys["linear_alpha"];
  copy_convolutions(out, adapted, modules.key().stated ? modules : keys["algo"], keys["conv_dim"], alpha);
  keys.dismiss_own("conv_*", "no convolution is adapted");
}

void import_lycoris(Import& out, const Keys& args) {
  out.set("adapter.name", "lokr", args["lora_type"]);
  args.dismiss("lora_rank lora_alpha lora_dropout *_lora_target peft_lora_* use_dora", "LyCORIS reads its own file");
  const auto file = out.side_file(args["lycoris_config"], "adapter");
  if (!file) return;
  const Json settings = read_settings(*file);
  const Keys keys = out.defaults("lycoris_defaults", "lycoris.").with("lycoris.", dotted(settings));
  const bool lokr = keys["algo"].word() == "lokr";
  out.set("adapter.name", matches("lokr loha", keys["algo"].word()) ? keys["algo"].word() : "lora", keys["algo"]);
  if (!matches("lokr loha lora locon", keys["algo"].word()))
    keys["algo"].unsupported("Gesso has LoRA, LoCon, DoRA, LoHa and LoKr, and trains a LoRA in its place");
  if (const Setting full = keys["full_matrix"]; lokr && full.flag()) {
    out.set("adapter.rank", highest_rank, full, "at this rank the second matrix is whole");
    keys.dismiss_own("linear_dim linear_alpha", "with full_matrix there is no rank, and no scale");
  } else {
    out.set("adapter.rank", std::min(keys["linear_dim"].integer(), highest_rank), keys["linear_dim"]);
    // SimpleTuner cuts alpha to a whole number, and LyCORIS takes 0 for the rank.
    const auto alpha = static_cast<int64_t>(std::min(keys["linear_alpha"].number(), 1e9));
    out.set("adapter.alpha", alpha > 0 ? Json(alpha) : Json("auto"), keys["linear_alpha"]);
  }
  lokr ? import_factor(out, keys) : keys.dismiss_own("*factor full_matrix", "only LoKr reads it");
  import_classes(out, keys, settings.value("apply_preset", Json()));
  import_convolutions(out, keys);
}

/// A list, that list as JSON text, or a file with it.
Json stated_modules(Import& out, const Setting& modules) {
  if (!modules.has_value() || modules.key().value.is_array()) return modules.key().value;
  if (modules.text().starts_with('['))
    return parse_settings("{\"list\": " + modules.text() + "}", modules.key().label())["list"];
  const auto file = out.side_file(modules, "adapter.targets");
  return file ? read_settings(*file) : Json();
}

void import_targets(Import& out, const Keys& args) {
  const Setting modules = args["peft_lora_target_modules"];
  const Setting preset = args[out.model().value("target_key", "lora_target")];
  if (const Json listed = stated_modules(out, modules); !listed.empty()) {
    out.set("adapter.targets", listed, modules);
    return preset.not_needed("peft_lora_target_modules takes its place");
  }
  const Json& presets = out.model()["targets"];
  out.set("adapter.targets", presets.value(preset.word(), presets["default"]), preset);
  if (preset.has_value() && !presets.contains(preset.word()))
    preset.unsupported("Gesso does not know these layers; set adapter.targets");
}

/// Some flavours have one unasked.
void import_assistant(Import& out, const Keys& args) {
  const Setting off = args["disable_assistant_lora"];
  const Setting flavour = args["model_flavour"];
  const Setting path = args["assistant_lora_path"];
  const Setting file = args["assistant_lora_weight_name"];
  const fs::path usual = out.model().value("assistants", Json::object()).value(flavour.word(), "");
  if (off.flag() || (!path.has_value() && usual.empty()))
    return args.dismiss("*assistant_lora*", "there is no assistant LoRA");
  copy_helper(out, path.has_value() ? path : flavour, path.has_value() ? path.text() : usual.parent_path().string(),
              file.has_value() ? file.text() : usual.filename().string());
  if (file.has_value()) Import::credit("adapter.helper", file);
}

void import_controlnet(Import& out, const Keys& args) {
  const Setting choice = args["controlnet"];
  if (!out.model().contains("controlnet")) {
    fail("It trains a ControlNet for ", out.model()["name"].get<std::string>(),
         ". Gesso has them for SD 1.5, SDXL, SD3 and FLUX.1.");
  }
  train_side_network(out, "controlnet", choice, args["controlnet_model_name_or_path"]);
  const Setting type = args["model_type"];
  type.word() == "full"
      ? Import::credit("adapter.name", type)
      : type.unsupported("SimpleTuner trains a LoRA on the ControlNet, and Gesso all of it; check the rate");
  args.dismiss("lora_* peft_lora_* lycoris_config use_dora *_lora_target", "all of the ControlNet is trained");
}

}  // namespace

void import_simpletuner_adapter(Import& out, const Keys& args) {
  const Setting type = args["model_type"];
  if (!matches("full lora", type.word())) type.reject("full or lora");
  if (args["controlnet"].flag()) return import_controlnet(out, args);
  if (const Setting encoders = args["train_text_encoder"]; encoders.has_value())
    out.set("adapter.text_encoders", trains_clip(out, encoders), encoders);
  if (type.word() == "full") {
    out.set("adapter.name", "none", type);
    if (args["mixed_precision"].word() == "bf16") out.set("train.weights", "bf16", args["mixed_precision"]);
    return args.dismiss("lora_* peft_lora_* lycoris_config use_dora *_lora_target", "all weights are trained");
  }
  Import::credit("adapter.name", type);
  out.copy_path("adapter.init_from", args["init_lora"]);
  import_assistant(out, args);
  const Setting kind = args["lora_type"];
  if (!matches("standard lycoris", kind.word())) kind.reject("standard or lycoris");
  if (kind.word() == "lycoris") return import_lycoris(out, args);
  const Setting dora = args["use_dora"];
  out.set("adapter.name", dora.flag() ? "dora" : "lora", dora.flag() ? dora : kind);
  Import::credit("adapter.name", kind);
  if (dora.flag() && matches("*quanto*", args["base_model_precision"].word()))
    dora.settle(Fate::carried, "SimpleTuner trains a plain LoRA beside quanto, and Gesso a DoRA");
  out.copy("adapter.rank", args["lora_rank"]);
  out.copy("adapter.alpha", args["lora_alpha"].has_value() ? args["lora_alpha"] : args["lora_rank"]);
  out.copy("adapter.dropout", args["lora_dropout"]);
  args["lora_dropout"].settle(Fate::carried, "it drops low-rank features, where PEFT drops inputs");
  import_targets(out, args);
}

}  // namespace gesso::import
