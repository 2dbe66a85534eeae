#pragma once

#include <vector>

#include "util/json.h"

/// Other trainers' names for settings, from the importers' rules in share/import. Those are read at the first call.
namespace gesso {

struct OtherName {
  std::string name;  ///< may be a shell pattern if it has no `keys`
  std::vector<std::string> trainers;
  std::vector<std::string> keys;  ///< Gesso's for it, as "adapter.rank" or "data.resolution"
  std::string note;               ///< such as "not needed: the memory planner chooses that"

  /// Such as "network_dim (kohya, musubi-tuner)".
  std::string label() const;
};

const std::vector<OtherName>& other_names();

/// Each with "name", "trainers", "keys" and "note".
Json other_names_json(const std::vector<OtherName>& names = other_names());

/// In lower case, without a flag's dashes or its value, and with underscores between words.
std::string as_search_word(std::string_view text);

/// Those that are called so, with or without their tables. If any of them has keys, only such.
std::vector<OtherName> named_exactly(std::string_view word);

/// Those whose pattern takes in the word, each under that name, the most particular first.
std::vector<OtherName> named_by_pattern(std::string_view word);

/// Sentences for an error about a key that has one or more such meanings.
std::string advice_for(const std::vector<OtherName>& names);

}  // namespace gesso
