#include "files/text_file.h"

#include <gesso/error.h>
#include <iconv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <optional>

#include "files/mapped_file.h"

namespace gesso {
namespace {

using Converter = std::unique_ptr<void, decltype(&iconv_close)>;

Converter open_converter(const std::string& encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding.c_str());
  return {reinterpret_cast<intptr_t>(converter) == -1 ? nullptr : converter, &iconv_close};
}

struct Decoded {
  std::string text;
  std::optional<size_t> bad_offset;
};

/// A zero character is a fault too: it means a binary file, or another encoding.
Decoded convert(std::string_view bytes, const std::string& encoding) {
  const Converter converter = open_converter(encoding);
  if (!converter) fail("This system cannot read the encoding ", encoding, ". `iconv -l` lists those that it can.");
  Decoded result;
  char* next = const_cast<char*>(bytes.data());
  for (size_t left = bytes.size(); left > 0 && !result.bad_offset;) {
    std::array<char, 4096> buffer;
    char* end = buffer.data();
    size_t room = buffer.size();
    const size_t start = bytes.size() - left;
    if (iconv(converter.get(), &next, &left, &end, &room) == static_cast<size_t>(-1) && errno != E2BIG)
      result.bad_offset = bytes.size() - left;
    if (std::find(buffer.data(), end, '\0') != end) result.bad_offset = bytes.find('\0', start);
    result.text.append(buffer.data(), end);
  }
  return result;
}

/// Without a mark, the zeros in spaces and Latin letters tell UTF-16.
std::string unicode_form(std::string_view bytes) {
  if (bytes.starts_with("\xff\xfe")) return "UTF-16LE";
  if (bytes.starts_with("\xfe\xff")) return "UTF-16BE";
  std::array<size_t, 2> zeros{};
  for (size_t i = 0; i < bytes.size(); ++i) zeros[i % 2] += bytes[i] == 0 ? 1 : 0;
  if (bytes.size() % 2 != 0 || 8 * std::ranges::max(zeros) <= bytes.size()) return "UTF-8";
  return zeros[1] > zeros[0] ? "UTF-16LE" : "UTF-16BE";
}

/// Marks also occur inside, where files were joined.
std::string tidied(std::string text) {
  constexpr std::string_view mark = "\ufeff";
  size_t kept = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (std::string_view(text).substr(i).starts_with(mark)) {
      i += mark.size() - 1;
    } else if (text[i] != '\r' || text[i + 1] != '\n') {
      text[kept++] = text[i] == '\r' ? '\n' : text[i];
    }
  }
  text.resize(kept);
  return text;
}

}  // namespace

std::string decode_text(std::string_view bytes, const std::string& name, const TextRules& rules) {
  if (std::ssize(bytes) > rules.most_mebibytes << 20)
    fail(name, " is larger than ", rules.most_mebibytes, " MiB. Check that it is the right file.");
  std::string encoding = unicode_form(bytes);
  Decoded decoded = convert(bytes, encoding);
  if (decoded.bad_offset && encoding == "UTF-8" && !rules.encoding.empty())
    decoded = convert(bytes, encoding = rules.encoding);
  if (decoded.bad_offset) fail(name, " is not ", encoding, " text at byte ", *decoded.bad_offset, ". ", rules.advice);
  return tidied(std::move(decoded.text));
}

std::string read_text(const fs::path& file, const TextRules& rules) {
  return decode_text(MappedFile(file).bytes(), file.string(), rules);
}

bool is_known_encoding(const std::string& encoding) { return !encoding.empty() && open_converter(encoding); }

}  // namespace gesso
