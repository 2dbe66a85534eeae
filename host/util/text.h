#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

/// Wording for messages and reports.
namespace gesso {

std::string join(const std::vector<std::string>& items, std::string_view separator = ", ");

/// The first few items, and how many more there are.
std::string join_some(std::vector<std::string> items, size_t most, std::string_view separator = ", ");

/// "1 image", "2 images".
std::string counted(int64_t count, std::string_view noun);

std::string with_digits(double value, int significant);
std::string format_bytes(int64_t bytes);
std::string format_duration(double seconds);

/// The candidate that `word` is most likely a misspelling of, if any is close.
std::optional<std::string> nearest(std::string_view word, const std::vector<std::string>& candidates);

/// The parts between separators, trimmed, without the empty ones.
std::vector<std::string> split(std::string_view text, std::string_view separators);

std::string_view trim(std::string_view text);
std::string ascii_lowercase(std::string text);

}  // namespace gesso
