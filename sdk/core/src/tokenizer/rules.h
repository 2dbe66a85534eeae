#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace gesso {

using Ids = std::vector<int64_t>;
using Vocabulary = std::unordered_map<std::string, int64_t>;

/// Text that is cut out whole before the rest is tokenized.
struct AddedToken {
  std::string text;
  int64_t id = 0;
  bool normalised = false;  ///< whether it is looked for after normalisation rather than before
};

/// All that tells one kind of tokenizer from another.
struct Rules {
  std::vector<AddedToken> added;
  std::function<std::string(std::string_view)> normalise;
  /// Appends the ids of normalised text that holds no added token.
  std::function<void(std::string_view, Ids&)> split;
  std::optional<int64_t> start, end;
  int64_t pad = 0;
  std::optional<bool> pads_left;  ///< unset if the files name no side
};

Rules byte_level_rules(const std::filesystem::path& folder);
Rules clip_rules(const std::filesystem::path& folder);
Rules t5_rules(const std::filesystem::path& folder);

}  // namespace gesso
