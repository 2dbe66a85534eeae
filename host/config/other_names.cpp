#include "config/other_names.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <map>

#include "config/document.h"
#include "util/embedded.h"
#include "util/text.h"

namespace gesso {
namespace {

constexpr std::array rule_files{"kohya", "ai-toolkit", "simpletuner", "onetrainer", "diffusers", "musubi-tuner"};

std::vector<std::string> words_of(const Json& list) { return split(list.get<std::string>(), " \n"); }

bool is_pattern(const std::string& name) { return name.find_first_of("*?[") != std::string::npos; }

bool fits(const std::string& pattern, const std::string& word) {
  return fnmatch(pattern.c_str(), word.c_str(), FNM_CASEFOLD) == 0;
}

/// Without the tables that it lies in.
std::string last_part(const std::string& name) { return name.substr(name.rfind('.') + 1); }

void add_once(std::vector<std::string>& list, const std::string& entry) {
  if (std::ranges::count(list, entry) == 0) list.push_back(entry);
}

/// Gesso's keys by the trainer's name for them.
using Targets = std::map<std::string, std::vector<std::string>>;

/// `table` has the trainer's names under each key, which starts with `prefix`.
void add_targets(Targets& targets, const std::string& prefix, const Json& table) {
  for (const auto& [key, names] : table.items()) {
    for (const std::string& name : words_of(names)) {
      if (name != key) add_once(targets[name], prefix + key);
    }
  }
}

/// `names` has only those that no other table gives.
Targets carried_over(const Json& rules) {
  Targets targets;
  add_targets(targets, "", rules["names"]);
  add_targets(targets, "optimizer.", rules["pairs"]);
  add_targets(targets, "objective.", rules.value("objective", Json()));
  for (const Json& optimizer : rules.value("options", Json())) {
    for (const char* kind : {"numbers", "flags"}) add_targets(targets, "optimizer.", optimizer[kind]);
  }
  for (const Json& model : rules["models"]) {
    add_targets(targets, "model.", model.value("parts", Json()));
    if (model.contains("tokens")) add_once(targets[model["tokens"]], "model.max_tokens");
  }
  return targets;
}

/// Each name or pattern that is not carried over, with the reason, in the order in which an import tries them.
std::vector<std::pair<std::string, std::string>> left_behind(const Json& rules) {
  std::vector<std::pair<std::string, std::string>> notes;
  for (const auto& [table, fate] : {std::pair("not_needed", "not needed: "), {"unsupported", "unsupported: "}}) {
    for (const auto& [reason, names] : rules[table].items()) {
      for (const std::string& name : words_of(names)) notes.emplace_back(name, fate + reason);
    }
  }
  return notes;
}

std::vector<OtherName> read_rules() {
  std::vector<OtherName> all;
  for (const char* file : rule_files) {
    const Json rules = parse_toml(std::string(embedded_file(concat("import/", file, ".toml")).value_or("")), file);
    const auto add = [&](const std::string& name, const std::vector<std::string>& keys, const std::string& note) {
      const auto is_same = [&](const OtherName& one) {
        return one.name == name && one.keys == keys && one.note == note;
      };
      const auto known = std::ranges::find_if(all, is_same);
      add_once((known != all.end() ? *known : all.emplace_back(OtherName{name, {}, keys, note})).trainers,
               rules["name"]);
    };
    const Targets carried = carried_over(rules);
    Targets related;
    add_targets(related, "", rules["related"]);
    const auto notes = left_behind(rules);
    for (const auto& [name, keys] : carried) add(name, keys, "");
    for (const auto& entry : related) {
      const auto note = std::ranges::find_if(notes, [&](const auto& one) { return fits(one.first, entry.first); });
      add(entry.first, entry.second, note != notes.end() ? note->second : "");
    }
    for (const auto& [name, note] : notes) {
      if (!carried.contains(name) && !related.contains(name)) add(name, {}, note);
    }
  }
  return all;
}

}  // namespace

std::string OtherName::label() const { return concat(name, " (", join(trainers), ")"); }

const std::vector<OtherName>& other_names() {
  static const std::vector<OtherName> all = read_rules();
  return all;
}

Json other_names_json(const std::vector<OtherName>& names) {
  Json list = Json::array();
  for (const OtherName& one : names)
    list.push_back({{"name", one.name}, {"trainers", one.trainers}, {"keys", one.keys}, {"note", one.note}});
  return list;
}

std::string as_search_word(std::string_view text) {
  return ascii_lowercase(join(split(text.substr(0, text.find('=')), " -"), "_"));
}

std::vector<OtherName> named_exactly(std::string_view word) {
  const std::string wanted = as_search_word(word);
  std::vector<OtherName> found;
  std::ranges::copy_if(other_names(), std::back_inserter(found), [&](const OtherName& one) {
    return !is_pattern(one.name) && concat(".", ascii_lowercase(one.name)).ends_with("." + wanted);
  });
  const auto is_keyless = [](const OtherName& one) { return one.keys.empty(); };
  if (!std::ranges::all_of(found, is_keyless)) std::erase_if(found, is_keyless);
  return found;
}

std::vector<OtherName> named_by_pattern(std::string_view word) {
  const std::string wanted = as_search_word(word);
  std::vector<OtherName> found;
  std::ranges::copy_if(other_names(), std::back_inserter(found), [&](const OtherName& one) {
    const std::string own = last_part(one.name);
    return is_pattern(one.name) && (fits(one.name, wanted) || (own != "*" && fits(own, wanted)));
  });
  std::ranges::stable_sort(found, std::greater(), [](const OtherName& one) { return one.name.size(); });
  for (OtherName& one : found) one.name = wanted;
  return found;
}

std::string advice_for(const std::vector<OtherName>& names) {
  std::vector<std::string> keys;
  std::vector<std::string> trainers;
  for (const OtherName& one : names) {
    for (const std::string& key : one.keys) add_once(keys, key);
    for (const std::string& trainer : one.trainers) add_once(trainers, trainer);
  }
  const std::string& note = names[0].note;
  const std::string origin = concat("That is a setting of ", join(trainers));
  if (note.empty()) return concat(origin, ". Did you mean ", join(keys, " or "), "? ");
  return concat(origin, ", and is ", note, ". Remove it", keys.empty() ? "" : ", or see " + join(keys, " and "), ". ");
}

}  // namespace gesso
