#include "web/form.h"

#include "checkpoint/run_folder.h"
#include "config/check.h"
#include "config/schema.h"
#include "files/child.h"
#include "files/scratch.h"
#include "hub/repository.h"
#include "import/import.h"
#include "import/reading.h"
#include "plugins/catalog.h"
#include "util/text.h"
#include "web/server.h"

namespace gesso::web {
namespace {

Json options_json(const std::vector<Option>& options, const std::string& table = "") {
  constexpr std::array types{"boolean", "integer",  "number", "text", "path", "numbers",
                             "texts",   "interval", "bytes",  "size", "paths"};
  Json list = Json::array();
  for (const Option& option : options) {
    list.push_back({{"name", option.name},
                    {"type", types.at(static_cast<size_t>(option.type))},
                    {"list", takes_list(table, option)},
                    {"default", to_json(option.fallback)},
                    {"words", option.words},
                    {"help", option.help}});
  }
  return list;
}

Json make_schema(Catalog& catalog) {
  Json tables;
  for (const TableSchema& table : host_schema())
    tables[table.name] = {
        {"options", options_json(table.options, table.name)}, {"plugins", Json::object()}, {"repeats", table.repeats}};
  for (const std::string& kind : kind::all) {
    Json& table = tables[kind::table_of(kind)];
    table["selector"] = kind == kind::family ? "family" : "name";
    for (const auto& [name, component] : catalog.usable(kind))
      table["plugins"][name] = {{"summary", component->summary()}, {"options", options_json(component->options())}};
  }
  tables["adapter"]["plugins"][no_adapter] = {{"summary", "Trains all weights"}, {"options", Json::array()}};
  tables["adapter"]["plugins"][frozen_denoiser] = {{"summary", "Trains only embeddings"}, {"options", Json::array()}};
  return tables;
}

/// Whether the host or any plugin declares a path of that name, such as "vae" or "table", in the table.
bool is_path(const Json& table, const std::string& name) {
  const auto declares = [&](const Json& owner) {
    return std::ranges::any_of(owner["options"], [&](const Json& option) {
      return (option["type"] == "path" || option["type"] == "paths") &&
             split(option["name"].get<std::string>(), ".").back() == name;
    });
  };
  return declares(table) || std::any_of(table["plugins"].begin(), table["plugins"].end(), declares);
}

/// The key that an error's line of the config holds.
std::string key_at(const Document& document, const std::string& origin) {
  const Json flat = document.root().flatten();
  for (const auto& entry : flat.items()) {
    const std::string key = join(split(entry.key(), "/"), ".");
    if (document.origin(key) == origin) return key;
  }
  return "";
}

}  // namespace

Form::Form(const Roots& roots, Catalog& catalog, std::vector<std::string> flags)
    : roots_(roots), catalog_(catalog), flags_(std::move(flags)), schema_(make_schema(catalog)) {}

void Form::change_paths(Json& value, const std::string& key, const fs::path& base,
                        const std::function<fs::path(const fs::path&)>& change) const {
  if (value.is_structured()) {
    for (const auto& [name, inner] : value.items()) {
      // Anything else could be more than one key once it is TOML.
      if (name.empty() || name.find_first_not_of("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-") !=
                              std::string::npos)
        fail(to_text(name), " is not the name of a setting.");
      change_paths(inner, key.empty() ? name : concat(key, ".", name), base, change);
    }
    return;
  }
  std::vector<std::string> names = split(key, ".");
  while (names.size() > 1 && names.back().find_first_not_of("0123456789") == std::string::npos) names.pop_back();
  if (!value.is_string() || !schema_.contains(names[0]) || !is_path(schema_[names[0]], names.back())) return;
  const std::string written = value;
  if (written.empty() || (names.back() == "table" && (written == "auto" || written == "none"))) return;
  if (key == "model.path" && is_hub_id(written) && !fs::exists((base / written).parent_path())) return;
  try {
    value = change(written).string();
  } catch (const Refusal& refusal) {
    throw Refusal(refusal.status, concat(key, ": ", refusal.what()));
  }
}

Form::Checked Form::check(Json settings) const {
  change_paths(settings, "", roots_.first(), [&](const fs::path& path) {
    return roots_.confined(import::is_windows_path(path) ? import::portable_path(path) : path.string());
  });
  for (const Json& entry : settings.value("data", Json::array())) {
    for (const char* key : {"path", "masks", "inputs", "inpaint_masks", "rejected"}) {
      if (!entry.contains(key)) continue;
      for (const Json& folder : entry[key]) {  // a text is a list of itself
        if (folder.is_string() && !folder.get<std::string>().empty()) roots_.confine_files(folder.get<std::string>());
      }
    }
  }
  const Json dataset = settings.value(Json::json_pointer("/data/0/path"), Json("run"));
  Json& output = settings["output"];
  if (!output.contains("name") && !output.contains("dir"))
    output["name"] = fs::path(dataset.get<std::string>()).filename().string();
  const std::string wanted =
      output.contains("dir") ? output["dir"].get<std::string>() : concat("runs/", output["name"].get<std::string>());
  const fs::path folder = roots_.confined(unused_folder(roots_.confined(wanted)));
  output["dir"] = folder.string();
  if (!settings.contains("version")) settings["version"] = config_version;
  return {.toml = to_toml(settings), .folder = folder};
}

Json Form::plan(const Checked& checked) const {
  const std::scoped_lock lock(planning_);
  const Scratch config;
  config.open().write(checked.toml);
  std::vector<std::string> words = flags_;
  words.insert(words.end(), {"plan", "--json", config.path()});
  const auto [status, printed, logged] = run_gesso(words);

  Json result{{"toml", checked.toml}, {"warnings", Json::array()}};
  for (const std::string& line : split(logged, "\n")) {
    if (line.starts_with("warning: ")) result["warnings"].push_back(line.substr(line.find(' ') + 1));
  }
  if (!printed.empty()) result["plan"] = Json::parse(printed);
  if (status == 0) return result;
  std::string error = last_error(logged);
  if (const size_t end = error.find(": "); error.starts_with(config.path().string())) {
    result["key"] = key_at(Document(config.path(), checked.toml), error.substr(0, end));
    error.erase(0, end + 2);
  }
  result["error"] = error.empty() ? concat("Planning ended with status ", status, ".") : error;
  return result;
}

Json Form::import(const std::string& text, const fs::path& file) const {
  const std::scoped_lock lock(using_catalog_);
  const bool is_own = text.find("[model]") != std::string::npos && text.find("[data]") != std::string::npos;
  const auto imported =
      is_own ? nullptr
             : import::import_text(text, {.file = file, .folder = file.parent_path(), .roots = roots_.all()}, catalog_);
  Json settings = Document(file, is_own ? text : imported->toml()).root();
  change_paths(settings, "", file.parent_path(), [&](const fs::path& path) {
    return import::is_windows_path(path) ? path : resolve(file.parent_path(), path);
  });
  return {{"settings", settings}, {"report", imported ? import::report_text(imported->report()) : ""}};
}

}  // namespace gesso::web
