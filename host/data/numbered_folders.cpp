#include "data/numbered_folders.h"

#include <utf8proc.h>

#include <algorithm>
#include <set>

#include "util/text.h"

namespace gesso {
namespace {

/// Past the limit of an epoch, and far from overflow.
constexpr int64_t most_repeats = 1'000'000'000;

/// With the digits and spaces of any script as ASCII's. Unicode has each script's digits in order, from 0.
std::string in_ascii(std::string_view text) {
  const auto is_digit = [](int32_t code) { return utf8proc_category(code) == UTF8PROC_CATEGORY_ND; };
  std::string result;
  while (!text.empty()) {
    int32_t code = 0;
    const auto length = utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &code);
    if (length <= 0) return "";
    text.remove_prefix(length);
    if (is_digit(code)) {
      int32_t before = 0;
      while (is_digit(code - before - 1)) ++before;
      code = '0' + before % 10;
    }
    result += utf8proc_category(code) == UTF8PROC_CATEGORY_ZS ? ' ' : static_cast<char>(code < 128 ? code : '?');
  }
  return result;
}

}  // namespace

std::optional<int64_t> kohya_repeats(const std::string& folder) {
  const std::string start = in_ascii(std::string_view(folder).substr(0, folder.find('_')));
  std::string_view digits = trim(start);
  if (digits.starts_with('+')) digits.remove_prefix(1);
  if (digits.empty() || digits.find_first_not_of("0123456789") != std::string_view::npos) return std::nullopt;
  int64_t number = 0;
  for (const char digit : digits) number = std::min(most_repeats, 10 * number + (digit - '0'));
  return number;
}

bool has_numbered_folders(const fs::path& folder) {
  std::error_code unreadable;
  return std::any_of(fs::directory_iterator(folder, unreadable), {}, [&](const fs::path& entry) {
    return kohya_repeats(entry.filename()) && fs::is_directory(entry, unreadable);
  });
}

std::string outside_numbered_folders(const std::string& name) {
  const size_t slash = name.find('/');
  const auto repeats = slash == std::string::npos ? std::nullopt : kohya_repeats(name.substr(0, slash));
  if (!repeats || slash != name.rfind('/'))
    return R"(not directly in a folder such as 10_name, and subfolders is "numbered")";
  return *repeats == 0 ? "its folder's name gives it 0 repeats" : "";
}

bool has_kohya_extension(const ListedFile& file) {
  static const std::set<std::string> extensions{".png", ".jpg", ".jpeg", ".webp", ".bmp", ".avif", ".jxl"};
  return extensions.contains(file.extension());
}

}  // namespace gesso
