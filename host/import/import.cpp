#include "import/import.h"

#include <boost/algorithm/string/replace.hpp>

#include <cmath>

#include "config/schema.h"
#include "hub/repository.h"
#include "import/reading.h"
#include "plugins/catalog.h"
#include "util/embedded.h"
#include "util/text.h"

namespace gesso::import {
namespace {

/// The host's, or else that of any plugin for the key's table.
OptionType type_of(const std::string& key, Catalog& catalog) {
  const std::vector<std::string> parts = split(key, ".");
  const std::string name = join({parts.begin() + (matches("data embeddings", parts[0]) ? 2 : 1), parts.end()}, ".");
  std::vector<Option> options = host_options(parts[0]);
  if (std::ranges::count(options, name, &Option::name) == 0) {
    for (const auto& entry : catalog.usable(parts[0]))
      std::ranges::copy(entry.second->options(), std::back_inserter(options));
  }
  const auto found = std::ranges::find(options, name, &Option::name);
  if (found == options.end()) fail("No plugin has the setting ", key, ".", catalog.refusals(parts[0]));
  return found->type;
}

/// "key=pattern" holds if that key is on and its value matches, and "!key=pattern" if not.
bool holds(const Json& stated, const std::string& term) {
  const size_t start = term.starts_with('!') ? 1 : 0;
  const size_t equals = term.find('=');
  SourceKey key{.value = stated.value(term.substr(start, equals - start), Json())};
  const std::string pattern = term.substr(equals + 1);
  const bool met = !key.value.is_structured() && (pattern == "false" || Setting(key).is_on()) &&
                   matches(pattern, Setting(key).text());
  return met == (start == 0);
}

/// Any of the signs is enough. A sign may join terms with "&", and needs them all.
bool shows(const Json& stated, const std::string& signs) {
  return std::ranges::any_of(split(signs, " \n"), [&](const std::string& sign) {
    return std::ranges::all_of(split(sign, "&"), [&](const std::string& term) { return holds(stated, term); });
  });
}

/// A model has the keys of the one whose `id` it is `like`, but for those that it states.
Json with_inherited(const Json& models, const Json& model) {
  if (!model.contains("like")) return model;
  const auto is_base = [&](const Json& one) { return one.value("id", "") == model.value("like", ""); };
  Json merged = with_inherited(models, *std::ranges::find_if(models, is_base));
  merged.erase("hints");
  merged.merge_patch(model);
  return merged;
}

}  // namespace

Import::Import(const std::string& trainer, const Places& places, Catalog& catalog)
    : rules_(rules_of(trainer)),
      file_(resolve(fs::current_path(), places.file)),
      folder_(places.folder),
      roots_(places.roots),
      catalog_(catalog) {}

Json Import::rules_of(const std::string& trainer) {
  Json rules = parse_settings(std::string(embedded_file("import/" + trainer + ".toml").value()), trainer);
  const Json models = rules["models"];
  for (Json& model : rules["models"]) model = with_inherited(models, model);
  rules["not_needed"].update(Json(rules["unread"]));
  return rules;
}

Keys Import::defaults(const std::string& table, const std::string& scope) {
  return Keys(keys_).with_defaults(scope, dotted(rules_.value(table, Json())));
}

Json Import::model_shown(const Json& stated, const std::string& evidence) const {
  for (const Json& model : rules_["models"]) {
    if (shows(stated, model.value(evidence, ""))) return model;
  }
  return nullptr;
}

bool Import::model_shows(const std::string& evidence) const { return job_shows(model_.value(evidence, "")); }

bool Import::job_shows(const std::string& signs) const {
  Json facts = stated_;
  if (const Json path = value("model.path"); path.is_string())
    facts["file"] = fs::path(path.get<std::string>()).filename().string();
  return shows(facts, signs);
}

Keys Import::defaults_for_model(const Json& stated) {
  stated_ = stated;
  for (const char* evidence : {"signs", "hints"}) {
    if (model_.is_null()) model_ = model_shown(stated, evidence);
  }
  if (model_.is_null()) model_ = rules_["models"][0];
  if (model_.contains("refusal"))
    fail(boost::replace_all_copy(model_["refusal"].get<std::string>(), "{trained}", rules_.value("trained", "")));
  return defaults("defaults").with_defaults("", model_.value("defaults", Json()));
}

void Import::credit(const std::string& key, const Setting& from) {
  from.settle(Fate::carried, "");
  if (std::ranges::count(from.key().targets, key) == 0) from.key().targets.push_back(key);
}

void Import::set(const std::string& key, Json value, const Setting& from, const std::string& remark) {
  std::erase_if(entries_, [&](const auto& entry) { return entry.first == key; });
  const std::string origin = from.key().stated ? from.key().label() : "the default of " + from.key().name;
  entries_.emplace_back(key, Entry{.value = std::move(value), .comment = origin});
  credit(key, from);
  from.settle(Fate::carried, remark);
}

void Import::copy(const std::string& key, const Setting& from, const Option* option) {
  if (!from.has_value()) return;
  switch (option != nullptr ? option->type : type_of(key, catalog_)) {
    case OptionType::boolean: return set(key, from.flag(), from);
    case OptionType::integer:
    case OptionType::interval: return set(key, from.integer(), from);
    case OptionType::numbers: return set(key, from.numbers(), from);
    case OptionType::number:
      if (std::isfinite(from.number())) return set(key, from.number(), from);
      if (key.find(".max_") != std::string::npos) return set(key, 0, from, "it sets no limit");
      return option != nullptr ? from.not_needed("it sets no limit") : from.reject("a finite number");
    default: return set(key, from.text(), from);
  }
}

void Import::copy_if_on(const std::string& key, const Setting& from) {
  if (from.is_on()) copy(key, from);
}

Json Import::value(const std::string& key) const {
  const auto entry = std::ranges::find(entries_, key, [](const auto& one) { return one.first; });
  return entry != entries_.end() ? entry->second.value : Json();
}

// Other trainers start relative paths at their working folder, which is usually at or above their config's.
std::optional<fs::path> Import::find(const std::string& written) const {
  const std::string path = portable_path(written);
  const fs::path folder = file_.parent_path();
  for (const fs::path& base : {folder, fs::current_path(), folder.parent_path(), folder.parent_path().parent_path()}) {
    fs::path found = resolve(base, path);
    const auto holds_it = [&](const fs::path& root) { return is_within(found, root); };
    if (std::error_code absent; fs::exists(found, absent) && (roots_.empty() || std::ranges::any_of(roots_, holds_it)))
      return found;
  }
  return std::nullopt;
}

std::string Import::written_form(const fs::path& path) const {
  const fs::path relative = path.lexically_relative(folder_);
  // A bare "models/x" could be taken for a hub id.
  return *relative.begin() == ".." ? path.string() : (is_hub_id(relative) ? "./" : "") + relative.string();
}

void Import::point_out(const std::string& line) {
  if (std::ranges::count(to_check_, line) == 0) to_check_.push_back(line);
}

std::string Import::path_for(const std::string& key, const std::string& written) {
  std::string path = portable_path(written);
  if (const auto found = find(path)) return written_form(*found);
  if (key == "model.path" && is_hub_id(path)) return path;
  const bool is_foreign = is_windows_path(path);
  if (!is_foreign) path = written_form(resolve(file_.parent_path(), path));
  if (key != "output.dir" || is_foreign) point_out(concat(key, " is ", path, ", which does not exist here"));
  return path;
}

void Import::copy_path(const std::string& key, const Setting& from) {
  if (from.has_value()) set(key, path_for(key, from.text()), from);
}

std::optional<fs::path> Import::side_file(const Setting& from, const std::string& target) {
  if (!from.has_value()) return std::nullopt;
  credit(target, from);
  if (const auto found = find(from.text())) return found;
  const std::string path = portable_path(from.text());
  fs::path beside = file_.parent_path() / fs::path(path).filename();
  if (find(beside) && fs::is_regular_file(beside)) {
    from.settle(Fate::carried, concat(path, " does not exist here, so ", beside.string(), " was read"));
    return beside;
  }
  from.unsupported("that file does not exist here, so its settings are missing");
  to_check_.push_back(concat(from.key().label(), " is ", path, ", which does not exist here. Put it beside ",
                             file_.filename().string(), " and import again, or write ", target, " yourself"));
  return std::nullopt;
}

void Import::add_prompt(Json prompt, const std::vector<Setting>& from) {
  const bool needs_images = model_.value("inputs", "") == "required" || model_.value("inpaints", false);
  if (needs_images && !prompt.contains("images")) {
    for (const Setting& setting : from) setting.not_needed("this prompt is left out");
    return from[0].unsupported(concat("a prompt without an input image is left out; give it images",
                                      model_.value("inpaints", false) ? " and a mask" : "", " in sample.prompts"));
  }
  Json prompts = value("sample.prompts");
  prompts.push_back(std::move(prompt));
  set("sample.prompts", prompts, from[0]);
  entries_.back().second.comment.clear();
  for (const Setting& setting : from) {
    if (setting.has_value()) credit("sample.prompts", setting);
  }
}

}  // namespace gesso::import
