#include <gesso/runtime/parse_json.h>

#include <array>
#include <fstream>

namespace gesso {
namespace {

struct PythonWord {
  std::string_view written, as_text;
};

constexpr std::array<PythonWord, 3> python_words{
    {{"NaN", R"("nan")"}, {"Infinity", R"("inf")"}, {"-Infinity", R"("-inf")"}}};

/// The length of the string or the comment that `text` starts with, and otherwise 1. It may reach past the end.
size_t token_length(std::string_view text) {
  if (text.starts_with("//")) return std::min(text.find_first_of("\r\n"), text.size());
  if (text.starts_with("/*")) return std::min(text.find("*/", 2), text.size()) + 2;
  if (text[0] != '"') return 1;
  size_t end = 1;
  while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
  return end + 1;
}

}  // namespace

std::optional<std::string> detail::scan_json(std::string_view text, std::string_view name, NonFinite non_finite) {
  constexpr int64_t deepest = 64;
  constexpr int64_t most_values = 4'000'000;
  const auto refuse = [&](const auto&... what) { fail(name, " has ", what..., ". Check that it is the right file."); };
  if (text.size() > largest_json) refuse("more than 100 MB of JSON");
  int64_t depth = 0;
  int64_t values = 0;
  std::string changed;
  size_t copied = 0;
  for (size_t i = 0; i < text.size(); i += token_length(text.substr(i))) {
    const char letter = text[i];
    const bool opens = letter == '[' || letter == '{';
    if (opens && ++depth > deepest) refuse("JSON that is nested more than ", deepest, " deep");
    if (letter == ']' || letter == '}') --depth;
    if ((opens || letter == ',') && ++values > most_values) refuse("more than ", most_values, " JSON values");
    if (non_finite == NonFinite::invalid || i < copied) continue;
    for (const auto& [written, as_text] : python_words) {
      if (letter != written[0] || !text.substr(i).starts_with(written)) continue;
      changed.append(text.substr(copied, i - copied)).append(non_finite == NonFinite::text ? as_text : "null");
      copied = i + written.size();
    }
  }
  if (copied == 0) return std::nullopt;
  changed += text.substr(copied);
  return changed;
}

nlohmann::ordered_json parse_json_or_null(std::string_view text) {
  try {
    auto value = parse_json(text, "", {.discard_invalid = true});
    if (value.is_discarded()) return nullptr;
    return value;
  } catch (const Error&) {
    return nullptr;
  }
}

std::string read_model_file(const std::filesystem::path& file) {
  std::error_code unreadable;
  const auto size = std::filesystem::file_size(file, unreadable);
  const std::ifstream stream(unreadable ? "" : file, std::ios::binary);
  if (!stream) fail("Cannot read ", file.string(), ". The model is incomplete: download that file again.");
  if (size > largest_json) fail(file.string(), " is larger than 100 MB. Check that it is the right file.");
  return concat(stream.rdbuf());
}

}  // namespace gesso
