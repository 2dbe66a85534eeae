#include "import/reading.h"

#include <boost/algorithm/string/replace.hpp>

#include "config/document.h"
#include "files/text_file.h"
#include "import/shell_words.h"
#include "import/yaml.h"
#include "util/system.h"
#include "util/text.h"

namespace gesso::import {
namespace {

constexpr const char* name_letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";

bool is_assignment(std::string_view line) {
  const size_t end = line.find_first_not_of(name_letters);
  return end > 0 && end != std::string::npos && trim(line.substr(end)).starts_with('=');
}

bool is_section(std::string_view line) {
  const size_t end = line.find_first_not_of(concat(name_letters, "[] "));
  return line.starts_with('[') && line.size() > 2 &&
         (end == std::string::npos ? line.ends_with(']') : line[end] == '#');
}

/// Where the message starts in a line such as "21:03:11-123456 INFO     message". 0 for any other line.
size_t message_start(const std::string& line) {
  const size_t level = line.find_first_not_of("0123456789:-., ");
  for (const std::string word : {"INFO", "WARNING", "ERROR", "DEBUG"}) {
    if (level != std::string::npos && line.substr(level).starts_with(word + " ")) return level + word.size();
  }
  return 0;
}

/// A line as wide as the console was cut within a word, and any other at a space.
std::string from_log(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  size_t width = 0;
  for (std::string line; std::getline(stream, line);) {
    lines.push_back(line.substr(0, line.find_last_not_of(' ') + 1));
    width = std::max(width, lines.back().size());
  }
  std::string settings;
  bool goes_on = false;
  for (size_t i = 0; i < lines.size(); ++i) {
    const size_t start = message_start(lines[i]);
    const std::string message(trim(lines[i].substr(start)));
    if (message.starts_with("end of toml")) break;
    if (message.starts_with("Showing toml")) settings.clear();
    if (is_assignment(message)) {
      settings += "\n" + message;
      goes_on = true;
    } else if (goes_on = goes_on && start == 0 && !message.empty() && !message.starts_with("```"); goes_on) {
      settings += (lines[i - 1].size() == width ? "" : " ") + message;
    }
  }
  return settings;
}

bool is_log(const std::string& text) {
  return std::ranges::any_of(split(text, "\n"), [](const std::string& line) { return message_start(line) > 0; });
}

/// For "C:\pictures" in double quotes, which is not valid in JSON, TOML or YAML, and for no-break spaces.
std::string mended(std::string text) {
  for (size_t i = 0; (i = text.find('"', i)) != std::string::npos; ++i) {
    if ((i > 0 && text[i - 1] == '\\') || !is_windows_path(text.substr(i + 1, 3))) continue;
    const size_t end = std::min(text.find_first_of("\"\n", i + 1), text.size());
    std::replace(&text[i], &text[end], '\\', '/');
  }
  return boost::replace_all_copy(text, "\u00a0", " ");
}

/// Without the fences of a forum's post.
std::string unfenced(const std::string& text) {
  std::istringstream lines(text);
  std::string kept;
  for (std::string line; std::getline(lines, line);) kept += (trim(line).starts_with("```") ? "" : line) + "\n";
  return kept;
}

bool is_json(const std::string& text) {
  std::vector<std::string> lines = split(unfenced(text), "\n");
  std::erase_if(lines, [](const std::string& line) { return line.starts_with("//"); });
  return !lines.empty() && (lines[0].starts_with('{') || (lines[0].starts_with('[') && !is_section(lines[0])));
}

/// A prompt or a log can start with "word: " too, so YAML needs its extension, or a key that ai-toolkit's files have.
bool is_yaml(const std::string& text, const std::string& name) {
  const std::string plain = boost::replace_all_copy(unfenced(text), "\u00a0", " ");
  const std::vector<std::string> lines = split(plain, "\n");
  const auto first = std::ranges::find_if(lines, [](const std::string& line) { return !line.starts_with('#'); });
  if (first == lines.end() || is_json(text) || (is_log(text) && !from_log(text).empty())) return false;
  const std::string word = first->substr(0, first->find_first_of(" \t"));
  const bool is_key = word.ends_with(':') && word.find_first_not_of(concat(name_letters, "\"'")) == word.size() - 1;
  if (!is_key && word != "---" && word != "%YAML") return false;
  return name.ends_with(".yaml") || name.ends_with(".yml") ||
         std::ranges::any_of(split(plain, " \t\n{,"), [](const std::string& key) {
           return key == "process:" || key == "\"process\":" || key == "name_or_path:";
         });
}

/// YAML takes a no-break space for a letter, so lines that a web page has indented with them would be misread.
Json parse_pasted_yaml(const std::string& text, const std::string& name) {
  const bool is_pasted = text.find("\n\u00a0") != std::string::npos || text.find(" \u00a0") != std::string::npos ||
                         text.find(":\u00a0") != std::string::npos;
  return parse_yaml(is_pasted ? boost::replace_all_copy(text, "\u00a0", " ") : text, name);
}

Json parse_strictly(const std::string& text, const std::string& name) {
  if (!is_json(text)) return parse_toml(text, name);
  try {
    return parse_json(text, name, {.non_finite = NonFinite::text, .comments = true});
  } catch (const Json::exception& error) {
    const std::string what = error.what();
    fail(name, " is not valid JSON: ", what.substr(what.find(' ') + 1, what.find("; last read") - what.find(' ') - 1),
         ". Mend that, or save it again from its trainer.");
  }
}

}  // namespace

Json parse_settings(const std::string& text, const std::string& name) {
  const bool yaml = is_yaml(text, name);
  const auto parse = yaml ? parse_pasted_yaml : parse_strictly;
  const std::string settings = !yaml && !is_json(text) && is_log(text) ? from_log(text) : unfenced(text);
  try {
    return parse(settings, name);
  } catch (const Error&) {
    return parse(mended(settings), name);
  }
}

Json read_settings(const fs::path& file) { return parse_settings(read_text(file), file); }

bool looks_like_settings(const std::string& text) {
  if (is_yaml(text, "")) return true;
  for (const std::string& line : split(is_log(text) ? from_log(text) : unfenced(text), "\n")) {
    if (!line.starts_with('#')) return is_json(text) || is_assignment(line) || is_section(line);
  }
  return false;
}

Json parse_flags(const std::vector<std::string>& words) {
  Json flags = Json::object();
  std::string name;
  for (const std::string& word : words) {
    if (word.starts_with("--")) {
      const size_t equals = word.find('=');
      name = word.substr(2, equals - 2);
      flags[name] = equals == std::string::npos ? Json(true) : Json(word.substr(equals + 1));
    } else if (!name.empty()) {
      Json& value = flags[name];
      if (value.is_string()) value = Json::array({value});
      value.is_array() ? value.push_back(word) : void(value = word);
    }
  }
  return flags;
}

Json parse_assignments(const Json& list) {
  Json table = Json::object();
  std::string name;
  for (const Json& entry : list.is_string() ? Json(split_words(list)) : list) {
    const std::string text = entry.is_string() ? entry.get<std::string>() : to_text(entry);
    if (const size_t equals = text.find('='); equals != std::string::npos) {
      name = trim(text.substr(0, equals));
      table[name] = text.substr(equals + 1);
    } else if (!name.empty()) {  // as in betas=(0.9, 0.99)
      table[name] = table[name].get<std::string>() + " " + text;
    } else {
      fail(to_text(entry), " should be of the form name=value.");
    }
  }
  for (Json& value : table) value = join(split(value.get<std::string>(), "'\""), "");
  for (Json& value : table) value = join(split(value.get<std::string>(), ","), ",");
  return table;
}

bool is_windows_path(const std::string& path) {
  const bool has_drive = path.size() > 2 && std::isalpha(static_cast<unsigned char>(path[0])) != 0 && path[1] == ':';
  return has_drive || path.starts_with("\\\\") || path.starts_with("//");
}

std::string portable_path(std::string written) {
  if (written.size() > 1 && written.starts_with('"') && written.ends_with('"'))
    written = written.substr(1, written.size() - 2);
  // "C:\training\new" has been read as a tab and a line end.
  for (const char* escape : {"\t/t", "\n/n", "\r/r", "\b/b", "\f/f", "\a/a", "\v/v", "\x1b/e", "\\/"})
    boost::replace_all(written, std::string(1, escape[0]), escape + 1);
  if (!is_windows_path(written)) return written;
  std::vector<std::string> parts = split(written, "/");
  const bool is_share = written.starts_with('/');
  if (!under_wsl() || parts.empty()) return (is_share ? "//" : "") + join(parts, "/");
  if (!is_share) {
    parts[0] = "mnt/" + ascii_lowercase(written.substr(0, 1));
    return "/" + join(parts, "/");
  }
  const bool is_own = parts.size() > 1 && (parts[0] == "wsl$" || parts[0] == "wsl.localhost");
  return is_own ? "/" + join({parts.begin() + 2, parts.end()}, "/") : "//" + join(parts, "/");
}

}  // namespace gesso::import
