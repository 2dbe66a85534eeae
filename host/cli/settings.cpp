#include <algorithm>
#include <cctype>
#include <deque>
#include <iostream>

#include "cli/commands.h"
#include "config/check.h"
#include "config/other_names.h"
#include "config/schema.h"
#include "util/text.h"

namespace gesso {
namespace {

struct Setting {
  std::string key;
  Option option;
  std::string accepts;
  std::vector<std::string> plugins;  ///< that declare it alike; none for the host's
};

using Settings = std::deque<Setting>;

/// The host's option that names a plugin gains their names as its words.
void add_plugins(Settings& all, const std::string& kind, Catalog& catalog) {
  const std::string table = kind::table_of(kind);
  Setting& selector = *std::ranges::find(all, table + (kind == kind::family ? ".family" : ".name"), &Setting::key);
  std::vector<std::string>& names = selector.option.words = catalog.names(kind);
  if (kind == kind::adapter) names.insert(names.end(), {no_adapter, frozen_denoiser});
  if (selector.option.fallback == Value("auto")) names.insert(names.begin(), "auto");
  selector.accepts = describe(selector.option);

  for (const auto& [name, component] : catalog.usable(kind)) {
    for (const Option& option : component->options()) {
      Setting own{concat(table, ".", option.name), option, describe(option), {name}};
      const auto known = std::ranges::find_if(all, [&](const Setting& one) {
        return one.key == own.key && one.accepts == own.accepts && one.option.fallback == option.fallback &&
               one.option.help == option.help;
      });
      known != all.end() ? known->plugins.push_back(name) : all.push_back(std::move(own));
    }
  }
}

Settings all_settings(Catalog& catalog) {
  Settings all;
  for (const TableSchema& table : host_schema()) {
    for (const Option& option : table.options)
      all.push_back({concat(table.name, ".", option.name), option, describe(option, table.name)});
  }
  all.push_back(
      {"sample.prompts", {.help = "What to draw"}, "a list of texts, or of tables with a prompt and its own settings"});
  for (const std::string& kind : kind::all) add_plugins(all, kind, catalog);
  return all;
}

/// At the start of one of its words, so that "lr" does not find "already".
bool mentions(std::string text, const std::string& word) {
  std::ranges::replace_if(text, [](char letter) { return letter == ' ' || letter == '-'; }, '_');
  text = ascii_lowercase(std::move(text));
  for (size_t at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) {
    if (at == 0 || std::isalnum(static_cast<unsigned char>(text[at - 1])) == 0) return true;
  }
  return false;
}

/// From the best.
enum class Match : uint8_t { key, other_name, value, in_key, in_other_name, in_help, none };

int64_t leading_to(const std::vector<OtherName>& names, const std::string& key) {
  return std::ranges::count_if(names, [&](const OtherName& one) { return std::ranges::count(one.keys, key) > 0; });
}

struct Found {
  std::vector<OtherName> names;
  bool exact = false;  ///< whether the word is the whole of those names
  Settings settings;
};

Found search(Settings settings, const std::string& word) {
  std::vector<OtherName> names = named_exactly(word);
  const auto is_called_so = [&](const Setting& one) { return concat(".", one.key).ends_with("." + word); };
  // That one trainer's "seed" is not needed says nothing to whoever looks for Gesso's.
  if (!names.empty() && names[0].keys.empty() && std::ranges::any_of(settings, is_called_so)) names.clear();
  const bool exact = !names.empty();
  if (!exact) {
    std::ranges::copy_if(other_names(), std::back_inserter(names),
                         [&](const OtherName& one) { return mentions(one.name, word); });
  }
  const auto match = [&](const Setting& one) {
    const auto has_it = [&](const std::vector<std::string>& values) {
      return std::ranges::count(values, word, as_search_word) > 0;
    };
    if (is_called_so(one)) return Match::key;
    if (exact && leading_to(names, one.key) > 0) return Match::other_name;
    if (has_it(one.option.words) || has_it(one.plugins)) return Match::value;
    if (mentions(one.key, word)) return Match::in_key;
    if (leading_to(names, one.key) > 0) return Match::in_other_name;
    return mentions(one.option.help, word) ? Match::in_help : Match::none;
  };
  std::vector<std::tuple<Match, int64_t, size_t>> ranked;
  for (size_t i = 0; i < settings.size(); ++i) {
    if (const Match how = match(settings[i]); how != Match::none)
      ranked.emplace_back(how, how == Match::key ? -leading_to(names, settings[i].key) : 0, i);
  }
  std::ranges::sort(ranked);
  Found found{.names = std::move(names), .exact = exact};
  for (const auto& [how, weight, index] : ranked) found.settings.push_back(std::move(settings[index]));
  // Patterns take in much that no trainer has, so they come last.
  if (found.settings.empty() && found.names.empty()) found.names = named_by_pattern(word);
  return found;
}

[[noreturn]] void refuse_word(const Settings& settings, const std::string& word) {
  std::vector<std::string> known;
  known.reserve(settings.size());
  for (const Setting& one : settings) known.push_back(split(one.key, ".").back());
  for (const OtherName& one : other_names()) {
    if (!one.keys.empty()) known.push_back(split(one.name, ".").back());
  }
  const auto guess = nearest(word, known);
  fail("No setting of Gesso's or of another trainer's matches \"", word, "\". ",
       guess ? "Did you mean " + *guess + "?" : "Try a shorter word, or see docs/settings.md.");
}

Json setting_json(const Setting& setting) {
  return {{"key", setting.key},
          {"accepts", setting.accepts},
          {"default", to_json(setting.option.fallback)},
          {"help", setting.option.help},
          {"plugins", setting.plugins}};
}

std::string meaning(const OtherName& one) {
  if (one.note.empty()) return concat(one.label(), " is ", join(one.keys, " or "));
  return concat(one.label(), " is ", one.note, one.keys.empty() ? "" : ". See ", join(one.keys, " and "));
}

std::string paragraph(const Setting& one) {
  const Json fallback = to_json(one.option.fallback);
  return concat(one.key, fallback.is_null() ? " (not set)" : " = " + toml_value(fallback),
                one.plugins.empty() ? "" : "  # for ", join(one.plugins), "\n  ", one.option.help, "\n  Takes ",
                one.accepts);
}

void print_found(const Found& found) {
  std::vector<std::string> paragraphs;
  std::ranges::transform(found.settings, std::back_inserter(paragraphs), paragraph);
  std::vector<std::string> lines;
  std::ranges::transform(found.names, std::back_inserter(lines), meaning);
  if (!lines.empty()) paragraphs.insert(found.exact ? paragraphs.begin() : paragraphs.end(), join(lines, "\n"));
  std::cout << join(paragraphs, "\n\n") << '\n';
}

}  // namespace

void settings_command(const Arguments& arguments, Catalog& catalog) {
  constexpr size_t longest = 200;
  if (arguments.word.size() > longest)
    fail("WORD has more than ", longest, " bytes. Give a setting's name or a part of it.");
  // "data.0.path" is "data.path".
  std::vector<std::string> parts = split(as_search_word(arguments.word), ".");
  if (parts.size() > 2 && parts[1].find_first_not_of("0123456789") == std::string::npos) parts.erase(parts.begin() + 1);
  const std::string word = join(parts, ".");

  const Settings all = all_settings(catalog);
  const Found found = search(all, word);
  if (found.settings.empty() && found.names.empty()) refuse_word(all, word);
  if (!arguments.json) return print_found(found);
  Json settings = Json::array();
  std::ranges::transform(found.settings, std::back_inserter(settings), setting_json);
  std::cout << to_text({{"settings", settings}, {"other_names", other_names_json(found.names)}}, 2) << '\n';
}

}  // namespace gesso
