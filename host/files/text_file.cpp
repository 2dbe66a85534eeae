#include "files/text_file.h"

#include <boost/algorithm/string/replace.hpp>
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

Converter open_converter(const std::string& from, const std::string& to = "UTF-8") {
  iconv_t converter = iconv_open(to.c_str(), from.c_str());
  return {reinterpret_cast<intptr_t>(converter) == -1 ? nullptr : converter, &iconv_close};
}

struct Decoded {
  std::string text, encoding;
  std::optional<size_t> bad_offset;
};

/// A zero character is a fault too: it means a binary file, or another encoding.
Decoded convert(std::string_view bytes, const std::string& encoding) {
  const Converter converter = open_converter(encoding);
  if (!converter) fail("This system cannot read the encoding ", encoding, ". `iconv -l` lists those that it can.");
  Decoded result{.encoding = encoding};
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

/// With its marks and its own line ends.
Decoded decode(std::string_view bytes, const TextRules& rules) {
  Decoded decoded = convert(bytes, unicode_form(bytes));
  if (decoded.bad_offset && decoded.encoding == "UTF-8" && !rules.encoding.empty())
    return convert(bytes, rules.encoding);
  return decoded;
}

Decoded require_text(std::string_view bytes, const std::string& name, const TextRules& rules) {
  if (std::ssize(bytes) > rules.most_mebibytes << 20)
    fail(name, " is larger than ", rules.most_mebibytes, " MiB. Check that it is the right file.");
  Decoded decoded = decode(bytes, rules);
  if (decoded.bad_offset)
    fail(name, " is not ", decoded.encoding, " text at byte ", *decoded.bad_offset, ". ", rules.advice);
  return decoded;
}

/// It ends before the first character that the encoding lacks.
std::string encode(std::string text, const std::string& encoding) {
  const Converter converter = open_converter("UTF-8", encoding);
  if (!converter) return "";
  std::string bytes(2 * text.size() + 16, '\0');
  char* next = text.data();
  char* end = bytes.data();
  size_t left = text.size();
  size_t room = bytes.size();
  iconv(converter.get(), &next, &left, &end, &room);
  bytes.resize(bytes.size() - room);
  return bytes;
}

constexpr std::string_view mark = "\ufeff";

/// Marks also occur inside, where files were joined.
std::string tidied(std::string text) {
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

/// Removes from the front of `text` what `tidied` makes `count` bytes of, with the marks that follow, and returns it.
std::string_view take_untidied(std::string_view& text, size_t count) {
  const std::string_view whole = text;
  for (size_t taken = 0;; ++taken) {
    while (text.starts_with(mark)) text.remove_prefix(mark.size());
    if (taken == count || text.empty()) return whole.substr(0, whole.size() - text.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : 1);
  }
}

}  // namespace

std::string decode_text(std::string_view bytes, const std::string& name, const TextRules& rules) {
  return tidied(require_text(bytes, name, rules).text);
}

std::string splice_text(std::string_view bytes, const std::string& name, const TextRules& rules,
                        const std::vector<Splice>& splices) {
  const Decoded old = require_text(bytes, name, rules);
  const std::string_view line_end = old.text.find("\r\n") != std::string::npos ? "\r\n" : "\n";
  std::string_view rest = old.text;
  std::string text;
  size_t done = 0;
  for (const Splice& splice : splices) {
    text.append(take_untidied(rest, splice.start - done)).append(boost::replace_all_copy(splice.text, "\n", line_end));
    take_untidied(rest, splice.end - splice.start);
    done = splice.end;
  }
  text.append(rest);
  const std::string encoded = encode(text, old.encoding);
  const Decoded again = decode(encoded, rules);
  return !again.bad_offset && again.text == text ? encoded : text;
}

std::string read_text(const fs::path& file, const TextRules& rules) {
  return decode_text(MappedFile(file).bytes(), file.string(), rules);
}

bool is_known_encoding(const std::string& encoding) { return !encoding.empty() && open_converter(encoding); }

}  // namespace gesso
