#include "import/onetrainer_versions.h"

#include <gesso/error.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <vector>

namespace gesso::import::onetrainer {
namespace {

constexpr int newest_config = 11;
constexpr int newest_concept = 2;
constexpr size_t most_keys = 10'000;

/// Tables that count as one key. Nothing in them is read, and some hold secrets.
constexpr std::array<std::string_view, 3> whole{"secrets", "cloud", "concept_stats"};

class Migration {
 public:
  Migration(const Json& file, const char* what, int newest) {
    if (!file.is_object()) fail(what, " should be a table of settings, but is of the type ", file.type_name(), ".");
    versioned_ = file.contains("__version");
    const Json stated = file.value("__version", Json(0));
    const std::string text = stated.is_string() ? stated.get<std::string>() : to_text(stated);
    const bool is_number = std::from_chars(text.data(), text.data() + text.size(), version_).ec == std::errc();
    if (!is_number || version_ < 0 || version_ > newest) {
      fail(what, " has OneTrainer's version ", to_text(stated).substr(0, 40), ", and Gesso reads 0 to ", newest, ". ",
           version_ > newest ? "Upgrade Gesso." : "Save it again from OneTrainer.");
    }
    for (const auto& [name, value] : file.items()) add(name, value);
  }

  bool versioned() const { return versioned_; }
  bool takes(int step) const { return version_ <= step; }
  bool has(const std::string& name) const { return names_.contains(name); }
  Json value(const std::string& name) const { return has(name) ? values_.at(names_.at(name)) : Json(); }

  /// What follows `prefix` in the names that start with it.
  std::vector<std::string> under(const std::string& prefix) const {
    std::vector<std::string> rests;
    for (auto one = names_.lower_bound(prefix); one != names_.end() && one->first.starts_with(prefix); ++one)
      rests.push_back(one->first.substr(prefix.size()));
    return rests;
  }

  /// Where a file has both names, the old one wins if the file says that it is old.
  void rename(const std::string& old, const std::string& name) {
    if (has(old) && (versioned_ || !has(name))) share(old, name);
    drop(old);
  }
  void share(const std::string& from, const std::string& name) { names_[name] = names_.at(from); }
  void drop(const std::string& name) { names_.erase(name); }
  void change(const std::string& name, Json value) { values_[names_.at(name)] = std::move(value); }
  void imply(const std::string& name, Json value) {
    drop(name);
    implied_[name] = std::move(value);
  }

  /// Makes a key of each entry of a table that was left whole.
  void open(const std::string& name) {
    const Json table = value(name);
    values_.erase(name);
    drop(name);
    for (const auto& [inner, entry] : table.items()) add(concat(name, ".", inner), entry);
  }

  Json result() const { return {{"values", values_}, {"names", names_}, {"implied", implied_}}; }

 private:
  void add(const std::string& name, const Json& value) {
    if (name.size() > 1000 || values_.size() >= most_keys)
      fail("It has more than ", most_keys, " keys, or one of over 1000 letters. Check that it is the right file.");
    const bool is_whole = std::ranges::count(whole, name) > 0;
    const bool is_read_later = name == "optimizer_defaults" || name == "optimizer.muon_adam_config";
    if (value.is_object() && !value.empty() && !is_whole && !is_read_later) {
      for (const auto& [inner, entry] : value.items()) add(concat(name, ".", inner), entry);
      return;
    }
    values_[name] = is_whole && !value.empty() ? Json(true) : value;
    names_[name] = name;
  }

  int version_ = 0;
  bool versioned_ = false;
  Json values_ = Json::object(), implied_ = Json::object();
  std::map<std::string, std::string> names_;
};

bool is_set(const Json& value) { return !value.empty() && value != 0 && value != false; }

void nest_optimizer(Migration& file) {
  if (file.value("optimizer").is_string()) file.rename("optimizer", "optimizer.optimizer");
  for (const std::string& option : file.under("optimizer_")) {
    if (!option.starts_with("defaults")) file.rename("optimizer_" + option, "optimizer." + option);
  }
  // These two are older than the steps.
  if (!file.has("optimizer.weight_decay")) file.rename("weight_decay", "optimizer.weight_decay");
  if (!file.has("lora_model_name")) file.rename("extra_model_name", "lora_model_name");
}

void nest_parts(Migration& file) {
  for (const std::string part : {"unet", "prior", "text_encoder", "text_encoder_2", "vae", "effnet_encoder", "decoder",
                                 "decoder_text_encoder", "decoder_vqgan"}) {
    for (const char* key : {"learning_rate", "weight_dtype", "model_name"})
      file.rename(concat(part, "_", key), concat(part, ".", key));
    file.rename("train_" + part, part + ".train");
    const std::string epochs = concat("train_", part, "_epochs");
    if (file.has(epochs)) file.imply(part + ".stop_training_after_unit", "EPOCH");
    file.rename(epochs, part + ".stop_training_after");
  }
  for (const std::string key : {"token_count", "initial_embedding_text"}) file.rename(key, "embedding." + key);
}

void name_loss_weight(Migration& file) {
  if (!is_set(file.value("min_snr_gamma"))) return;
  file.imply("loss_weight_fn", "MIN_SNR_GAMMA");
  file.drop("loss_weight_strength");
  file.rename("min_snr_gamma", "loss_weight_strength");
}

void name_distribution(Migration& file) {
  file.imply("timestep_distribution", is_set(file.value("noising_weight")) ? "SIGMOID" : "UNIFORM");
  if (const Json bias = file.value("noising_bias"); bias.is_number())
    file.change("noising_bias", bias.get<double>() - 0.5);
}

void name_layer_filter(Migration& file) {
  file.rename("lora_layers", "layer_filter");
  file.rename("lora_layer_preset", "layer_filter_preset");
  file.rename("lora_layers_regex", "layer_filter_regex");
}

void name_transformer(Migration& file) {
  const std::vector<std::string> old = file.under("prior."), current = file.under("transformer.");
  if (old.empty() || (!file.versioned() && !current.empty())) return;
  for (const std::string& key : current) file.drop("transformer." + key);
  for (const std::string& key : old) file.rename("prior." + key, "transformer." + key);
}

/// Only the denoiser's type has a counterpart in Gesso.
void spread_weight_dtype(Migration& file) {
  for (const char* name : {"unet.weight_dtype", "transformer.weight_dtype"}) {
    if (file.has("weight_dtype") && (file.value(name).is_null() || file.value(name) == "NONE"))
      file.share("weight_dtype", name);
  }
}

/// OneTrainer's window keeps each optimizer's options in a table, and presets state them only there.
void use_saved_options(Migration& file) {
  const Json name = file.value("optimizer.optimizer"), tables = file.value("optimizer_defaults");
  if (!name.is_string() || !tables.is_object() || tables.empty()) return;
  const Json saved = tables.value(name.get<std::string>(), Json());
  if (file.under("optimizer.").size() > 1 || !saved.is_object()) return;
  file.open("optimizer_defaults");
  const std::string table = concat("optimizer_defaults.", name.get<std::string>(), ".");
  for (const std::string& option : file.under(table)) {
    if (option != "optimizer") file.rename(table + option, "optimizer." + option);
  }
}

/// Older than the steps: a concept had no inner tables.
void nest_concept(Migration& file) {
  for (const std::string& key : file.under("")) {
    if (key.starts_with("prompt_") || key.find("tag") != std::string::npos) {
      if (key.find('.') == std::string::npos) file.rename(key, "text." + key);
    } else if (key.starts_with("enable_") || key.starts_with("random_")) {
      file.rename(key, "image." + key);
    }
  }
}

}  // namespace

// Steps 4 and 10 reshape memory switches and the names of output formats, and step 6 mends a null that means the same.
// None of those changes an import.
Json migrate_config(const Json& config, bool built_in) {
  Migration file(config, "It", newest_config);
  if (file.takes(0)) nest_optimizer(file);
  if (file.takes(1)) nest_parts(file);
  if (file.takes(2)) name_loss_weight(file);
  if (file.takes(3) && (file.versioned() || (!built_in && !file.has("timestep_distribution")))) name_distribution(file);
  if (file.takes(5)) {
    file.rename("save_after", "save_every");
    file.rename("save_after_unit", "save_every_unit");
  }
  if (file.takes(7)) name_layer_filter(file);
  if (file.takes(8)) name_transformer(file);
  if (file.takes(9)) spread_weight_dtype(file);
  use_saved_options(file);
  return file.result();
}

Json migrate_concept(const Json& entry) {
  Migration file(entry, "A concept", newest_concept);
  if (!file.versioned()) nest_concept(file);
  if (file.takes(0)) file.rename("repeats", "balancing");
  // Whatever the version says, so that what is marked for validation is never trained on.
  if (file.has("validation_concept")) {
    const bool validation = is_set(file.value("validation_concept"));
    file.change("validation_concept", validation ? "VALIDATION" : "STANDARD");
    if (validation || !file.has("type")) file.share("validation_concept", "type");
    file.drop("validation_concept");
  }
  return file.result();
}

}  // namespace gesso::import::onetrainer
