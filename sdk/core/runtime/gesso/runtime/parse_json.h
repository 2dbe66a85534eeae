#pragma once

#include <gesso/error.h>
#include <nlohmann/json.hpp>

#include <filesystem>
#include <optional>
#include <string_view>

/// All JSON text from outside the program is parsed here.
namespace gesso {

constexpr size_t largest_json = 100'000'000;

/// What becomes of NaN, Infinity and -Infinity, which Python writes and JSON does not have.
enum class NonFinite : uint8_t {
  null,
  text,  ///< "nan", "inf" and "-inf"
  invalid,
};

struct JsonOptions {
  NonFinite non_finite = NonFinite::null;
  bool comments = false;
  bool discard_invalid = false;  ///< invalid text gives a discarded value, in place of nlohmann's exception
};

namespace detail {

/// Checks the limits. Returns the text to parse, if that is not `text`.
GESSO_API std::optional<std::string> scan_json(std::string_view text, std::string_view name, NonFinite non_finite);

}  // namespace detail

/// Parsed JSON takes up to thirty times its bytes, and is copied by recursion, so its size and depth have limits. Past
/// one it is an `Error` that starts with `name`. Ask for `nlohmann::json` where an object may have thousands of keys.
template <class Parsed = nlohmann::ordered_json>
Parsed parse_json(std::string_view text, std::string_view name, JsonOptions options = {}) {
  const std::optional<std::string> changed = detail::scan_json(text, name, options.non_finite);
  return Parsed::parse(changed ? std::string_view(*changed) : text, nullptr, !options.discard_invalid,
                       options.comments);
}

/// For text that the program can do without. It is null if it is invalid, or past a limit.
GESSO_API nlohmann::ordered_json parse_json_or_null(std::string_view text);

/// One of a model's small files, whole.
GESSO_API std::string read_model_file(const std::filesystem::path& file);

}  // namespace gesso
