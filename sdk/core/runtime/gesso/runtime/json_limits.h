#pragma once

#include <gesso/error.h>

#include <filesystem>
#include <fstream>
#include <string_view>

/// Parsed JSON takes up to thirty times its bytes, and is copied by recursion. These bounds are checked before parsing.
namespace gesso {

constexpr size_t largest_json = 100'000'000;

/// Returns `text`. Past a limit it is an `Error` that starts with `name`.
inline std::string_view within_json_limits(std::string_view text, std::string_view name) {
  constexpr int64_t deepest = 64;
  constexpr int64_t most_values = 4'000'000;
  const auto refuse = [&](const auto&... what) { fail(name, " has ", what..., ". Check that it is the right file."); };
  if (text.size() > largest_json) refuse("more than 100 MB of JSON");
  int64_t depth = 0;
  int64_t values = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '"') quoted = !quoted;
    if (letter == '\\') ++i;
    if (quoted) continue;
    const bool opens = letter == '[' || letter == '{';
    if (opens && ++depth > deepest) refuse("JSON that is nested more than ", deepest, " deep");
    if (letter == ']' || letter == '}') --depth;
    if ((opens || letter == ',') && ++values > most_values) refuse("more than ", most_values, " JSON values");
  }
  return text;
}

/// One of a model's small files, whole.
inline std::string read_model_file(const std::filesystem::path& file) {
  std::error_code unreadable;
  const auto size = std::filesystem::file_size(file, unreadable);
  const std::ifstream stream(unreadable ? "" : file, std::ios::binary);
  if (!stream) fail("Cannot read ", file.string(), ". The model is incomplete: download that file again.");
  if (size > largest_json) fail(file.string(), " is larger than 100 MB. Check that it is the right file.");
  return concat(stream.rdbuf());
}

}  // namespace gesso
