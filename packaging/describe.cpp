// Writes what follows from the declarations of the command line, the settings, and the plugins beside this program.
//
//   gesso-describe completion FILE   for bash
//   gesso-describe settings FILE     docs/settings.md

#include <boost/algorithm/string/replace.hpp>

#include <iostream>
#include <set>

#include "cli/arguments.h"
#include "config/check.h"
#include "config/schema.h"
#include "files/atomic_write.h"
#include "plugins/catalog.h"
#include "util/text.h"

namespace {

using namespace gesso;

std::string completion(Catalog& catalog) {
  std::vector<std::string> commands;
  std::string cases;
  for (const auto& [command, flags] : flags_by_command()) {
    commands.push_back(command);
    cases += concat("      ", command, ") words='", join(flags, " "), "' ;;\n");
  }
  std::set<std::string> keys;
  for (const TableSchema& table : host_schema()) {
    for (const Option& option : table.options)
      keys.insert(concat(table.name, table.repeats ? ".0." : ".", option.name));
  }
  for (const std::string& kind : kind::all) {
    for (const auto& [name, component] : catalog.usable(kind)) {
      for (const Option& option : component->options()) keys.insert(concat(kind::table_of(kind), ".", option.name));
    }
  }
  return concat(R"sh(_gesso() {
  local word=$2 previous=$3 words= ending=
  if ((COMP_CWORD == 1)); then
    words=')sh",
                join(commands, " "), R"sh( --help --version'
  elif [[ $previous == --set || $previous == --unset ]]; then
    words=')sh",
                join({keys.begin(), keys.end()}, " "), R"sh('
    [[ $previous == --set ]] && ending== && compopt -o nospace 2>/dev/null
  elif [[ $previous == --device ]]; then
    words='auto cpu cuda'
  elif [[ $word == -* ]]; then
    case ${COMP_WORDS[1]} in
)sh",
                cases, R"sh(    esac
  fi
  mapfile -t COMPREPLY < <(compgen -W "$words" -S "$ending" -- "$word")
}
complete -o default -F _gesso gesso
)sh");
}

std::string table_of(const std::vector<Option>& options, const std::string& table = "") {
  if (options.empty()) return "";
  std::string text = "\n| Key | Default | Takes | Meaning |\n|---|---|---|---|\n";
  for (const Option& option : options) {
    const Json fallback = to_json(option.fallback);
    text += concat("| `", option.name, "` | ", fallback.is_null() ? "" : "`" + toml_value(fallback) + "`", " | ",
                   boost::replace_all_copy(describe(option, table), " in quotes", ""), " | ", option.help, " |\n");
  }
  return text;
}

/// Components with the same options share a table.
std::string components_of(const std::string& kind, Catalog& catalog) {
  std::string text;
  std::map<std::string, std::string> first_with;
  for (const auto& [name, component] : catalog.usable(kind)) {
    const std::string table = table_of(component->options());
    const auto [entry, is_first] = first_with.try_emplace(table, name);
    text += concat("\n### ", name, "\n\n", component->summary(), ".",
                   is_first || table.empty() ? "\n" + table : " It has the options of " + entry->second + ".\n");
  }
  return text;
}

std::string settings(Catalog& catalog) {
  std::string text = R"(# Settings

Every key of a config, and the options of the bundled plugins. [Commands and configs](config.md) has the rules that hold
for all of them. `./dev lint --fix` writes this page from the declarations in the code.
)";
  for (const TableSchema& table : host_schema()) {
    text += concat("\n## ", table.name, "\n");
    if (table.name == "data") text += "\nRepeat `[[data]]` for each folder.\n";
    if (table.name == "embeddings") text += "\nRepeat `[[embeddings]]` for each word.\n";
    if (table.name == "sample")
      text += "\n`prompts` is a list of texts, or of tables with a `prompt` and any of these keys but `every`.\n";
    text += table_of(table.options, table.name);
    for (const std::string& kind : kind::all) {
      if (kind::table_of(kind) == table.name) text += components_of(kind, catalog);
    }
  }
  return text;
}

}  // namespace

int main(int count, char** words) {
  try {
    const std::map<std::string, std::string (*)(Catalog&)> texts{{"completion", completion}, {"settings", settings}};
    if (count != 3 || !texts.contains(words[1])) fail("Usage: gesso-describe completion|settings FILE");
    Catalog catalog({}, {}, host_options);
    std::erase_if(catalog.plugins(), [](const Plugin& plugin) { return !is_within(plugin.file, library_folder()); });
    write_file(fs::absolute(words[2]), texts.at(words[1])(catalog));
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
