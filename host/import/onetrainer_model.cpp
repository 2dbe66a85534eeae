// Which model OneTrainer's config trains, which parts of it, and by which method.

#include <boost/algorithm/string.hpp>

#include <cmath>

#include "hub/repository.h"
#include "import/onetrainer.h"
#include "import/tasks.h"
#include "util/text.h"

namespace gesso::import::onetrainer {
namespace {

std::string denoiser_key(const Import& out, const char* key) {
  return concat(out.model()["denoiser"].get<std::string>(), ".", key);
}

/// Patterns for the parts of layers' names that are asked for, or none for all layers.
struct Layers {
  Setting from;
  std::vector<std::string> patterns;
};

Layers chosen_layers(const Import& out, const Settings& args) {
  // OneTrainer's window fills the filter in from the preset, and its own presets rely on that.
  const Setting preset = args["layer_filter_preset"];
  const std::string of_preset = out.model()["layer_presets"].value(preset.word(), "");
  const bool by_preset = !args["layer_filter"].has_value() && !of_preset.empty();
  Layers layers{.from = args[by_preset ? "layer_filter_preset" : "layer_filter"]};
  const bool regex = args["layer_filter_regex"].flag() && !by_preset;
  args["layer_filter_regex"].not_needed("it says how the filter is read");
  const std::string filter = by_preset ? of_preset : layers.from.text();
  layers.patterns = split(filter, ",");
  // An empty entry matches every layer.
  if (std::ssize(layers.patterns) != std::ranges::count(filter, ',') + 1) layers.patterns.clear();
  const Json known = out.model().value("known_expressions", Json::object());
  for (std::string& pattern : layers.patterns) {
    if (known.contains(pattern)) {
      pattern = known[pattern];
      continue;
    }
    if (regex && boost::erase_all_copy(pattern, ".*").find_first_of("\\^$*+?()[]{}|") != std::string::npos) {
      layers.from.unsupported("Gesso takes patterns with * and ?, so all layers are trained; set adapter.targets");
      return {.from = layers.from};
    }
    if (regex) pattern = boost::replace_all_copy(boost::replace_all_copy(pattern, ".*", "*"), ".", "?");
    pattern = concat("*", pattern, "*");
  }
  return layers;
}

void import_targets(Import& out, const Settings& args) {
  const auto [from, patterns] = chosen_layers(out, args);
  const std::vector<std::string> targets = patterns.empty() ? std::vector<std::string>{"all"} : patterns;
  out.set("adapter.targets", targets, from);
  if (!out.model().contains("linear_layers")) return;
  const auto is_linear = [&](const std::string& target) { return matches(out.model()["linear_layers"], target); };
  copy_convolutions(out, !std::ranges::all_of(targets, is_linear), from, args["conv_rank"], args["conv_alpha"]);
}

void import_lora(Import& out, const Settings& args) {
  const Setting type = args["peft_type"];
  const bool lokr = type.word() == "lokr";
  const bool dora = type.word() == "lora" && args["lora_decompose"].flag();
  const bool is_product = matches("lokr loha", type.word());
  out.set("adapter.name", is_product ? type.word() : (dora ? "dora" : "lora"), args["training_method"]);
  Import::credit("adapter.name", type);
  if (!is_product && type.word() != "lora")
    type.unsupported("Gesso has LoRA, DoRA, LoHa and LoKr, and trains a LoRA in its place");
  if (dora) {
    Import::credit("adapter.name", args["lora_decompose"]);
    const Setting axis = args["lora_decompose_output_axis"];
    axis.flag() ? Import::credit("adapter.name", axis)
                : axis.unsupported("OneTrainer learns a magnitude for each input, and Gesso one for each output");
  }
  out.copy("adapter.rank", args[lokr ? "lokr_dim" : "lora_rank"]);
  out.copy("adapter.alpha", args["lora_alpha"]);
  if (lokr && args["lokr_decompose_factor"].number() > 0) out.copy("adapter.factor", args["lokr_decompose_factor"]);
  for (const char* name : {"lokr_decompose_both", "lokr_weight_decompose", "lokr_full_matrix"}) {
    if (lokr && args[name].flag()) args[name].unsupported("Gesso trains the plain LoKr, at adapter.rank");
  }
  if (!is_product) out.copy_if_on("adapter.dropout", args["dropout_probability"]);
  out.copy_path("adapter.init_from", args["lora_model_name"]);
  import_targets(out, args);
}

void import_method(Import& out, const Settings& args, bool trains_networks) {
  const Setting method = args["training_method"];
  const Setting stored = args[denoiser_key(out, "weight_dtype")];
  if (!matches("lora fine_tune embedding", method.word())) method.reject("LORA, FINE_TUNE or EMBEDDING");
  if (trains_networks && method.word() == "fine_tune") {
    out.set("adapter.name", "none", method);
    if (stored.word() == "bfloat_16" && args["train_dtype"].word() != "float_16")
      out.set("train.weights", "bf16", stored);
    if (const Layers layers = chosen_layers(out, args); !layers.patterns.empty())
      layers.from.unsupported("OneTrainer fine-tunes only these layers, and Gesso the whole denoiser");
    return args.dismiss("lora_* layer_filter peft_type dropout_probability", "all weights are trained");
  }
  if (trains_networks) {
    import_lora(out, args);
  } else {
    out.set("adapter.name", "frozen", method);
    args.dismiss("lora_* layer_filter* peft_type dropout_probability *.train *.learning_rate",
                 "only embeddings are trained");
  }
  if (!matches("*_8 *w8a8* nfloat_4", stored.word())) return;
  const std::string format = stored.word() == "nfloat_4" ? "nf4" : (stored.word().starts_with("int") ? "int8" : "fp8");
  out.set("memory.quantize", format, stored);
  if (matches("*w8a8*", stored.word())) out.set("compile.matmul", format, stored);
}

void import_files(Import& out, const Settings& args) {
  const Setting base = args["base_model_name"];
  const Setting own_file = args[denoiser_key(out, "model_name")];
  out.copy_path("model.path", base);
  if (own_file.has_value() && out.model().contains("part_folders")) {
    const Json folder = out.value("model.path");
    if (matches("http://* https://*", own_file.text())) {
      own_file.key().value = fs::path(own_file.text().substr(0, own_file.text().find('?'))).filename().string();
      own_file.unsupported("Gesso takes no address of a file; download it, and set model.path");
    }
    out.copy_path("model.path", own_file);
    if (!folder.is_string() || is_hub_id(folder) || matches("*.safetensors", folder)) {
      base.unsupported("the denoiser has a file of its own, so name the VAE and the text encoders under [model]");
    } else {
      base.key().targets.clear();
      for (const auto& [key, inner] : out.model()["part_folders"].items())
        out.set("model." + key, (fs::path(folder.get<std::string>()) / inner.get<std::string>()).string(), base);
    }
  }
  own_file.not_needed("OneTrainer does not read it for this model");
  out.copy_path("model.vae", args["vae.model_name"]);
}

/// The rate of a part, if it learns at all.
std::optional<Setting> rate_of(const Settings& args, const std::string& part) {
  const Setting own = args[part + ".learning_rate"];
  const Setting rate = own.has_value() ? own : args["learning_rate"];
  const Setting stop = args[part + ".stop_training_after"];
  const Setting unit = args[part + ".stop_training_after_unit"];
  const bool stops = stop.has_value() && unit.is_on();
  const bool at_zero = own.has_value() && !own.is_on();
  if (!args[part + ".train"].flag() || at_zero || (stops && (!stop.is_on() || unit.word() == "always"))) {
    args.dismiss(concat(part, ".train ", part, ".learning_rate ", part, ".stop_*"), "that part is not trained");
    return std::nullopt;
  }
  if (std::isinf(rate.number())) rate.reject("a number, such as 0.0001 or 1e-4");
  if (stops && (unit.word() != "epoch" || stop.number() < args["epochs"].number()))
    stop.unsupported("Gesso trains each part to the end");
  return rate;
}

bool is_included(Import& out, const Settings& args, const std::string& encoder) {
  const Setting included = args[encoder + ".include"];
  if (included.flag() || !out.model().contains("optional_encoders")) return true;
  const std::string option = out.model()["optional_encoders"].value(encoder, "");
  option.empty() ? included.unsupported("Gesso uses this encoder all the same") : out.set(option, false, included);
  args.dismiss(encoder + ".*", "that encoder is left out");
  return false;
}

std::optional<Setting> import_text_encoders(Import& out, const Settings& args) {
  std::optional<Setting> rate;
  std::vector<Setting> frozen;
  for (const std::string& name : split(out.model()["encoders"].get<std::string>(), " ")) {
    const Setting trained = args[name + ".train"];
    const bool trainable = matches(out.model().value("trainable_encoders", ""), name);
    const std::optional<Setting> own = is_included(out, args, name) ? rate_of(args, name) : std::nullopt;
    if (!own) {
      if (trainable) frozen.push_back(trained);
    } else if (!trainable) {
      trained.unsupported("Gesso trains only CLIP encoders");
      args.dismiss(name + ".learning_rate", "Gesso does not train that encoder");
    } else {
      out.set("adapter.text_encoders", true, trained);
      if (rate && rate->number() != own->number())
        (own->key().name == "learning_rate" ? *rate : *own)
            .unsupported("Gesso has one rate for all text encoders, and takes the first");
      own->not_needed("the first encoder's rate is the same");
      if (!rate) rate = own;
    }
  }
  for (const Setting& trained : frozen) {
    if (rate) trained.unsupported("Gesso trains both CLIP encoders, or neither, so this one is trained too");
  }
  return rate;
}

}  // namespace

void refuse_others(const Import& out, const Json& stated) {
  for (const auto& [key, rule] : out.rules()["refusals"].items()) {
    SourceKey given{.name = key, .value = stated.value(key, out.rules()["defaults"][key])};
    if (rule.contains("method") && !matches(rule["method"], stated.value("training_method", ""))) continue;
    for (const auto& [name, spellings] : rule["names"].items()) {
      if (!matches(spellings, Setting(given).text())) continue;
      fail("It trains ", name, " (", stated.contains(key) ? "" : "the default ", key, " is ", Setting(given).text(),
           "). ", rule["instead"].get<std::string>());
    }
  }
}

Rates import_model(Import& out, const Settings& args) {
  import_files(out, args);
  if (out.model().contains("tokens")) out.copy_if_on("model.max_tokens", args[out.model()["tokens"]]);
  if (const Setting skip = args["text_encoder_layer_skip"]; out.model().value("skips_layers", false) && skip.is_on())
    out.set("model.clip_skip", std::min<int64_t>(skip.integer(), 1000) + 1, skip, "OneTrainer counts from 0");
  if (out.model().value("guided", false)) out.copy("objective.guidance", args[denoiser_key(out, "guidance_scale")]);
  Rates rates{.embeddings = import_embeddings(out, args)};
  if (args["training_method"].word() != "embedding") {
    rates.denoiser = rate_of(args, out.model()["denoiser"]);
    rates.encoders = import_text_encoders(out, args);
  }
  if (!rates.denoiser && !rates.encoders && !rates.embeddings) {
    fail("It trains neither the denoiser, a CLIP encoder nor an embedding, and Gesso trains only those. Check ",
         args[denoiser_key(out, "train")].key().label(), " and that part's rate.");
  }
  import_method(out, args, rates.denoiser || rates.encoders);
  args[denoiser_key(out, "train")].not_needed("Gesso trains the denoiser unless its rate is 0");
  return rates;
}

}  // namespace gesso::import::onetrainer
