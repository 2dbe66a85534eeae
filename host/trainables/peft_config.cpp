#include "trainables/peft_config.h"

#include <regex>

namespace gesso {
namespace {

/// The first pattern counts that matches the path, or its last words. Most are plain names, which need no regex.
double value_for(const std::string& path, const Json& patterns, double usual) {
  constexpr size_t longest = 1000;
  if (patterns.is_null()) return usual;
  for (const auto& [pattern, value] : patterns.items()) {
    const bool plain = pattern.find_first_of("^$*+?()[]{}|\\") == std::string::npos || pattern.size() > longest;
    if (plain ? ("." + path).ends_with("." + pattern)
              : std::regex_match(path.substr(0, longest), std::regex("(.*\\.)?(" + pattern + ")")))
      return value.get<double>();
  }
  return usual;
}

}  // namespace

PeftConfig::PeftConfig(const fs::path& file, const Metadata& metadata) : file_(file) {
  const fs::path beside = file.parent_path() / "adapter_config.json";
  const auto in_header = metadata.find("lora_adapter_metadata");
  if (in_header == metadata.end() && (file.stem() != "adapter_model" || !fs::exists(beside))) return;
  try {
    keys_ = parse_json(in_header != metadata.end() ? in_header->second : read_model_file(beside), file_);
  } catch (const Json::exception& error) {
    damaged(error);
  }
}

void PeftConfig::damaged(const std::exception& error) const {
  fail("The PEFT config of ", file_, " is damaged (", error.what(), "). Download the adapter again.");
}

std::string PeftConfig::folder_of(const std::string& stem) const {
  const std::string word = stem.substr(0, stem.find('.'));
  return keys_.contains(word + ".r") || keys_.contains(word + ".lora_alpha") ? word : "";
}

// A pipeline saves each network's config with the folder before its keys, and a single network saves them bare.
void PeftConfig::apply(StoredUpdate& update, const std::string& stem, const std::string& folder) const {
  const auto get = [&](const std::string& name) {
    const std::string key = keys_.contains(name) ? name : concat(folder, ".", name);
    return keys_.contains(key) ? keys_[key] : Json();
  };
  std::string path = stem;
  for (const std::string& prefix : {std::string("base_model.model."), folder + "."}) {
    if (path.starts_with(prefix)) path.erase(0, prefix.size());
  }
  try {
    const Json alpha = get("lora_alpha").is_null() ? get("alpha") : get("lora_alpha");
    if (!alpha.is_null()) update.peft_alpha = value_for(path, get("alpha_pattern"), alpha);
    if (!get("r").is_null()) update.peft_rank = value_for(path, get("rank_pattern"), get("r"));
    update.rank_stabilised = get("use_rslora") == true;
  } catch (const Json::exception& error) {
    damaged(error);
  } catch (const std::regex_error& error) {
    damaged(error);
  }
}

}  // namespace gesso
