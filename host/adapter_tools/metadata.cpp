#include "adapter_tools/metadata.h"

#include <set>

#include "util/text.h"

namespace gesso {
namespace {

using nlohmann::json;

const std::string triggers_key = "modelspec.trigger_phrase";
const std::string tags_key = "ss_tag_frequency";

std::string text_of(const json& value) { return value.dump(-1, ' ', false, json::error_handler_t::replace); }

/// From the root, the home folder, a drive or a share.
bool is_path(const std::string& text) {
  const bool on_drive = text.size() > 3 && std::isalpha(static_cast<unsigned char>(text[0])) != 0 && text[1] == ':' &&
                        (text[2] == '/' || text[2] == '\\');
  const bool from_root = text.starts_with('/') && text.find('/', 1) != std::string::npos;
  return (on_drive || from_root || text.starts_with("~/") || text.starts_with("\\\\")) &&
         text.find_first_not_of("/\\") != std::string::npos;
}

std::string without_folders(const std::string& text) { return is_path(text) ? split(text, "/\\").back() : text; }

json without_folders(const json& value) {
  if (value.is_string()) return without_folders(value.get<std::string>());
  if (!value.is_structured()) return value;
  json result = value.is_array() ? json::array() : json::object();
  for (const auto& [key, member] : value.items())
    (value.is_array() ? result.emplace_back() : result[without_folders(key)]) = without_folders(member);
  return result;
}

/// These say what a file is for, so one file's word stands if no other says otherwise.
bool is_about_the_model(const std::string& key) {
  return key == "ss_base_model_version" || key == "ss_network_module" || key == "modelspec.architecture" ||
         key == "modelspec.implementation" || key == "modelspec.sai_model_spec" || key == "modelspec.resolution" ||
         key == "modelspec.prediction_type" || key == "modelspec.license";
}

/// They are counts by tag, by folder.
void add_tags(json& all, const json& more) {
  if (!more.is_object()) return;
  for (const auto& [folder, tags] : more.items()) {
    std::string name = folder;
    for (int copy = 2; all.contains(name) && all[name] != tags; ++copy) name = concat(folder, " ", copy);
    all[name] = tags;
  }
}

std::string alpha_of(const RankAndScale& update) { return concat(update.scale * static_cast<double>(update.rank)); }

}  // namespace

json json_in(const Metadata& metadata, const std::string& key) {
  const auto text = metadata.find(key);
  if (text == metadata.end() || (!text->second.starts_with('{') && !text->second.starts_with('['))) return {};
  try {
    return parse_json<json>(text->second, key);
  } catch (const std::exception&) {
    return {};
  }
}

Metadata carried_over(const Metadata& metadata) {
  Metadata kept;
  for (const auto& [key, value] : metadata) {
    if (key.starts_with("sshs_") || key.starts_with("modelspec.hash_") || key == "lora_adapter_metadata") continue;
    const json within = json_in(metadata, key);
    const json shortened = without_folders(within);
    kept[key] = shortened != within ? text_of(shortened) : without_folders(value);
  }
  kept.emplace("format", "pt");
  return kept;
}

Metadata merged(const std::vector<Metadata>& all, const fs::path& out) {
  std::map<std::string, std::vector<std::string>> values;
  json tags = json::object();
  std::vector<std::string> triggers;
  for (const Metadata& one : all) {
    for (const auto& [key, value] : one) values[key].push_back(value);
    add_tags(tags, json_in(one, tags_key));
    for (std::string& trigger : split(one.contains(triggers_key) ? one.at(triggers_key) : "", ",")) {
      if (std::ranges::count(triggers, trigger) == 0) triggers.push_back(std::move(trigger));
    }
  }
  Metadata metadata{{"modelspec.title", out.stem()}, {"ss_output_name", out.stem()}};
  if (!triggers.empty()) metadata[triggers_key] = join(triggers);
  if (!tags.empty()) metadata[tags_key] = text_of(tags);
  for (const auto& [key, stated] : values) {
    const auto agreeing = static_cast<size_t>(std::ranges::count(stated, stated[0]));
    if (agreeing == (is_about_the_model(key) ? stated.size() : all.size())) metadata.emplace(key, stated[0]);
  }
  return metadata;
}

void note_ranks(Metadata& metadata, std::optional<RankAndScale> linear, std::optional<RankAndScale> convolutions) {
  if (const auto usual = linear ? linear : convolutions) {
    metadata["ss_network_dim"] = concat(usual->rank);
    metadata["ss_network_alpha"] = alpha_of(*usual);
  }
  json arguments = json_in(metadata, "ss_network_args");
  if (!convolutions || !arguments.is_object() || !arguments.contains("conv_dim")) return;
  arguments["conv_dim"] = concat(convolutions->rank);
  arguments["conv_alpha"] = alpha_of(*convolutions);
  metadata["ss_network_args"] = text_of(arguments);
}

std::string names_and_weights(const std::vector<WeightedFile>& files) {
  std::vector<std::string> names;
  names.reserve(files.size());
  for (const auto& [path, weight] : files) names.push_back(concat(path.stem().string(), ":", weight));
  return join(names);
}

}  // namespace gesso
