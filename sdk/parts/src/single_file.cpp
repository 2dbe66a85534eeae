#include <gesso/log.h>
#include <gesso/parts/single_file.h>
#include <gesso/parts/text_encoders.h>
#include <nlohmann/json.hpp>

#include <cstring>
#include <fstream>

#include "part_tensors.h"

namespace gesso::parts {
namespace {

std::optional<StoredTensors> inside(const StoredTensors& file, const PartSource& source) {
  for (const std::string& prefix : source.prefixes) {
    if (file.has_under(prefix)) return file.under(prefix);
  }
  return std::nullopt;
}

/// Without the names that a pipeline, a trainer's class, DDP or torch.compile puts before every tensor.
StoredTensors unwrapped(StoredTensors tensors) {
  for (const char* wrapper : {"model.", "diffusion_model.", "transformer.", "unet.", "net.", "module.", "_orig_mod."}) {
    const bool wraps_all = tensors.has_under(wrapper) && tensors.without({wrapper}).shapes.empty();
    if (wraps_all && tensors.prefix.size() < 128) return unwrapped(tensors.under(wrapper));
  }
  return tensors;
}

}  // namespace

Option part_option(const std::string& option, const std::string& what) {
  return {.name = option, .type = OptionType::path, .help = "A file or folder that replaces " + what};
}

Option distilled_option(const std::string& what) {
  return {.name = "distilled",
          .type = OptionType::boolean,
          .help = "Whether a single file holds " + what + ", which its shapes cannot tell; base if unset"};
}

bool is_distilled_file(const ModelFiles& files, const Options& options) {
  const bool* stated = options.find<bool>("distilled");
  const StoredTensors* file = files.single_file();
  if (stated != nullptr && file == nullptr)
    fail(
        "model.distilled is for single files, and model.path is a folder, whose configs say so themselves. Remove it.");
  if (stated != nullptr || file == nullptr) return stated != nullptr && *stated;
  if (const std::string name = file->files.at(0).filename(); strcasestr(name.c_str(), "turbo") != nullptr) {
    log::warn(concat(name, " is taken for a base model, since its tensors cannot tell. If it is the turbo model, set ",
                     "model.distilled = true; false ends this warning."));
  }
  return false;
}

bool has_part(const PartSource& source, const ModelFiles& files, const Options& options) {
  if (options.find<std::string>(source.option) != nullptr) return true;
  if (files.single_file() != nullptr) return inside(*files.single_file(), source).has_value();
  return files.has(source.folder + "/config.json");
}

std::optional<StoredTensors> part_tensors(const PartSource& source, const ModelFiles& files, const Options& options) {
  if (const auto* path = options.find<std::string>(source.option)) {
    const StoredTensors file = files.read_header(*path);
    return inside(file, source).value_or(file);
  }
  const StoredTensors* file = files.single_file();
  if (file == nullptr) return std::nullopt;
  if (auto tensors = inside(*file, source)) return tensors;
  fail(file->files[0].string(), " has no ", source.option, ". Set model.", source.option, " to that part's own file.");
}

ConfigFile locate_part(const PartSource& source, ModelFiles& files, const Options& options,
                       const std::function<std::string(const StoredTensors&)>& infer) {
  return locate_tensors(part_tensors(source, files, options), source, files, options, infer);
}

ConfigFile locate_tensors(std::optional<StoredTensors> tensors, const PartSource& source, ModelFiles& files,
                          const Options& options, const std::function<std::string(const StoredTensors&)>& infer) {
  const std::string config = source.folder + "/config.json";
  if (const auto* path = options.find<std::string>(source.option)) {
    if (const std::ifstream own(*path + "/config.json"); own) files.describe(config, concat(own.rdbuf()));
  }
  if (tensors) {
    if (!files.has(config)) files.describe(config, infer(*tensors));
    files.locate(source.folder, std::move(*tensors));
  }
  return files.config(config);
}

StoredTensors denoiser_tensors(const StoredTensors& file) {
  const std::vector<std::string> marks{"v_pred", "ztsnr"};
  for (const char* prefix : {"model.diffusion_model.", "diffusion_model."}) {
    if (file.has_under(prefix)) return unwrapped(file.under(prefix).without(marks));
  }
  return unwrapped(file.without(marks).without(
      {"first_stage_model.", "vae.", "conditioner.", "cond_stage_model.", "text_encoders."}));
}

std::string json_object(const std::vector<std::pair<std::string, Value>>& fields) {
  auto object = nlohmann::ordered_json::object();
  for (const auto& [key, value] : fields) {
    auto& place = object[key];
    const auto* text = std::get_if<std::string>(&value);
    if (text != nullptr && (text->starts_with('[') || text->starts_with('{'))) {
      place = nlohmann::ordered_json::parse(*text);
      continue;
    }
    std::visit(
        [&]<class T>(const T& held) {
          if constexpr (!std::is_same_v<T, std::monostate>) place = held;
        },
        value);
  }
  return object.dump(2) + "\n";
}

std::string json_list(const std::vector<int64_t>& numbers) { return nlohmann::json(numbers).dump(); }

std::string json_list(const std::vector<std::string>& texts) { return nlohmann::json(texts).dump(); }

std::string pipeline_class(const ModelFiles& files) {
  return files.has("model_index.json") ? files.config("model_index.json").text("_class_name", "") : "";
}

int64_t token_count(const Options& options, int64_t fallback, int64_t most) {
  const auto* chosen = options.find<int64_t>("max_tokens");
  if (chosen != nullptr && *chosen > most) {
    fail("This model takes at most ", most, " tokens, and ", *chosen, " were asked for. Lower max_tokens.");
  }
  return chosen != nullptr ? *chosen : fallback;
}

}  // namespace gesso::parts
