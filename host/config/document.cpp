#include "config/document.h"

#include <boost/algorithm/string/replace.hpp>
#include <gesso/error.h>
#include <gesso/log.h>
#include <toml++/toml.h>

#include <algorithm>
#include <charconv>

#include "config/migration.h"
#include "files/text_file.h"
#include "util/text.h"

namespace gesso {
namespace {

constexpr int64_t deepest_key = 64;
/// Each dot in a key is a level of toml++'s recursion, which it does not limit.
constexpr int64_t most_dots = 20'000;

std::string child_key(const std::string& parent, std::string_view name) {
  return concat(parent, parent.empty() ? "" : ".", name);
}

using Visitor = std::function<void(const std::string& key, const toml::node& node)>;

Json to_json(const toml::node& node, const std::string& key, const Visitor& visit) {
  if (std::ranges::count(key, '.') > deepest_key)
    fail("The config is nested more than ", deepest_key, " deep. Check that it is the right file.");
  visit(key, node);
  if (const auto* table = node.as_table()) {
    Json result = Json::object();
    for (const auto& [name, value] : *table)
      result[std::string(name.str())] = to_json(value, child_key(key, name.str()), visit);
    return result;
  }
  if (const auto* array = node.as_array()) {
    Json result = Json::array();
    for (const toml::node& value : *array)
      result.push_back(to_json(value, child_key(key, std::to_string(result.size())), visit));
    return result;
  }
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* integer = node.as_integer()) return integer->get();
  if (const auto* number = node.as_floating_point()) return number->get();
  if (const auto* flag = node.as_boolean()) return flag->get();
  return concat(toml::node_view(node));  // a date
}

std::string line_of(const std::string& text, size_t number) {
  std::istringstream lines(text);
  std::string line;
  for (size_t i = 0; i < number; ++i) std::getline(lines, line);
  return std::string(trim(line));
}

std::string advice(const std::string& line) {
  const auto has = [&](std::string_view text) { return line.find(text) != std::string::npos; };
  if (has("\\")) return "Put a Windows path in 'single quotes', or use forward slashes.";
  if (has("“") || has("”") || has("‘") || has("’")) return "Use straight quotes (\") in place of curly ones.";
  if (has("\u00a0")) return "It has a no-break space; retype its spaces.";
  return "Settings look like: name = \"text\", rank = 16, lr = 1e-4, upscale = true.";
}

std::vector<std::string> split_key(const std::string& key) {
  std::vector<std::string> names;
  std::istringstream parts(key + ".");
  for (std::string name; std::getline(parts, name, '.');) names.push_back(name);
  return names;
}

std::optional<size_t> as_index(const std::string& name) {
  size_t index = 0;
  const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), index);
  return error == std::errc() && end == name.data() + name.size() ? std::optional(index) : std::nullopt;
}

bool is_table_list(const Json& value) {
  return value.is_array() && !value.empty() && std::ranges::all_of(value, &Json::is_object);
}

void write_table(std::ostream& out, const std::string& key, const Json& table) {
  for (const auto& [name, value] : table.items()) {
    if (!value.is_object() && !is_table_list(value)) out << name << " = " << toml_value(value) << '\n';
  }
  for (const auto& [name, value] : table.items()) {
    const std::string child = child_key(key, name);
    if (value.is_object()) write_table(out << "\n[" << child << "]\n", child, value);
    if (!is_table_list(value)) continue;
    for (const Json& entry : value) write_table(out << "\n[[" << child << "]]\n", child, entry);
  }
}

std::string config_text(const fs::path& file) {
  if (!fs::exists(file)) fail("There is no config at ", file.string(), ". Name one, or write one with `gesso init`.");
  return read_text(file);
}

Json parse(const std::string& text, const std::string& name, const Visitor& visit) {
  if (std::ranges::count(text, '.') > most_dots)
    fail(name, " has more than ", most_dots, " dots, which is too many for a config. Check the path.");
  try {
    return to_json(toml::parse(text), "", visit);
  } catch (const toml::parse_error& error) {
    const std::string line = line_of(text, error.source().begin.line).substr(0, 200);
    fail(name, ":", error.source().begin.line, ": `", line, "` is not valid TOML. ", error.description(), ". ",
         advice(line));
  }
}

}  // namespace

Json parse_toml(const std::string& text, const std::string& name) {
  return parse(text, name, [](const auto&, const auto&) {});
}

Document::Document(const fs::path& file) : Document(file, config_text(file)) {}

Document::Document(const fs::path& file, const std::string& text)
    : folder_(resolve(fs::current_path(), file).parent_path()) {
  root_ = parse(text, file, [&](const std::string& key, const toml::node& node) {
    origins_[key] = key.empty() ? file.string() : concat(file.string(), ":", node.source().begin.line);
  });
  for (const char* list : {"data", "embeddings"}) {  // [data] can only mean a single [[data]]
    if (!root_.contains(list) || !root_[list].is_object()) continue;
    for (const auto& [name, value] : root_[list].items())
      origins_[concat(list, ".0.", name)] = origin(concat(list, ".", name));
    root_[list] = Json::array({root_[list]});
  }
  for (const std::string& change : migrate(root_)) log::info(concat(file.string(), ": ", change));
}

void Document::set(const std::string& key, const std::string& text, const std::string& origin) {
  Json* place = &root_;
  for (const std::string& name : split_key(key)) {
    const auto index = as_index(name);
    if (index && (place->is_array() || place->is_null()) && *index <= place->size()) {
      place = &(*place)[*index];
    } else if (!index && !name.empty() && (place->is_object() || place->is_null())) {
      place = &(*place)[name];
    } else {
      fail(origin, " ", key, ": there is no place called \"", name,
           "\" there. Keys look like train.steps or data.0.path.");
    }
  }
  std::erase_if(origins_, [&](const auto& entry) { return entry.first.starts_with(key + "."); });
  origins_[key] = origin;
  try {
    *place = to_json(*toml::parse("value = " + text).get("value"), key, [](const auto&, const auto&) {});
    if (place->is_number() || place->is_boolean()) typed_[key] = text;
  } catch (const toml::parse_error&) {
    *place = text;
  }
}

bool Document::unset(const std::string& key) {
  Json* parent = &root_;
  const std::vector<std::string> names = split_key(key);
  for (const std::string& name : names) {
    const auto index = as_index(name);
    const bool listed = index && parent->is_array() && *index < parent->size();
    if (!listed && !parent->contains(name)) return false;
    if (&name != &names.back()) {
      parent = listed ? &(*parent)[*index] : &(*parent)[name];
    } else if (listed) {
      parent->erase(*index);
    } else {
      parent->erase(name);
    }
  }
  return true;
}

std::string Document::origin(std::string key) const {
  while (!origins_.contains(key)) key.resize(key.find('.') == std::string::npos ? 0 : key.rfind('.'));
  return origins_.at(key);
}

std::optional<std::string> Document::typed(const std::string& key) const {
  const auto entry = typed_.find(key);
  return entry == typed_.end() ? std::nullopt : std::optional(entry->second);
}

std::string toml_value(const Json& value) {
  if (!value.is_structured()) return boost::replace_all_copy(to_text(value), "\x7f", "\\u007f");
  std::vector<std::string> parts;
  for (const auto& [name, inner] : value.items())
    parts.push_back((value.is_object() ? name + " = " : "") + toml_value(inner));
  if (value.is_object()) return concat("{ ", join(parts), " }");
  return is_table_list(value) ? concat("[\n  ", join(parts, ",\n  "), ",\n]") : concat("[", join(parts), "]");
}

std::string to_toml(const Json& settings) {
  std::ostringstream out;
  write_table(out, "", settings);
  return out.str();
}

}  // namespace gesso
