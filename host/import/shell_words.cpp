#include "import/shell_words.h"

#include <boost/algorithm/string/replace.hpp>
#include <gesso/error.h>

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "util/text.h"

namespace gesso::import {
namespace {

constexpr const char* variable_letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
constexpr size_t most_filled_in = 1 << 20;

class Splitter {
 public:
  explicit Splitter(std::string_view text) : rest_(text) {}

  std::vector<std::vector<std::string>> split() && {
    while (!rest_.empty()) quote_ != 0 ? step_in_quotes() : step();
    if (quote_ != 0) fail("A quote in the command is never closed. Close it.");
    end_command();
    return std::move(commands_);
  }

 private:
  void add(std::string_view text) { (word_ ? *word_ : word_.emplace()).append(text); }

  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  bool next_is(std::string_view letters, size_t offset = 0) const {
    return offset < rest_.size() && letters.find(rest_[offset]) != std::string_view::npos;
  }

  bool at_escape() const { return !is_powershell_ && next_is("\\"); }

  bool at_comment() const {
    const std::string start = ascii_lowercase(std::string(rest_.substr(0, 5)));
    const bool for_cmd = start.starts_with("::") || start.starts_with("rem ") || start == "@rem ";
    return !word_ && (next_is("#") || (words_.empty() && for_cmd));
  }

  /// Whether a flag comes next, after any blanks from `offset` on.
  bool flag_follows(size_t offset) const {
    return rest_.substr(std::min(rest_.find_first_not_of(" \t", offset), rest_.size())).starts_with("--");
  }

  /// The length of the mark that continues a line, or 0. Scripts that programs write have it at the very end too, and
  /// before the next flag on the same line.
  size_t continuation() const {
    if (!next_is("\\^`")) return 0;
    const size_t end = std::min(rest_.find_first_not_of(" \t", 1), rest_.size());
    if (next_is("\n", end)) return end + 1;
    return !word_ && (end == rest_.size() || flag_follows(end)) ? end : 0;
  }

  // A backslash escapes little, because most of them are in Windows paths.
  void step() {
    if (const size_t length = continuation(); length > 0) {
      take(length);
    } else if (at_comment()) {
      take(rest_.find('\n'));
    } else if (at_escape() && next_is(" \"'", 1) && !next_is("-", 2)) {
      add(take(2).substr(1));
    } else if (next_is("\"'")) {
      quote_ = take(1)[0];
      add("");
    } else if (next_is(" \t\n;&|>")) {
      if (next_is(">") && word_ == "2") word_.reset();
      // Manuals print a command with a flag on each line, and no marks.
      next_is(" \t") || (next_is("\n") && flag_follows(1)) ? end_word() : end_command();
      take(1);
    } else if (!fill_variable()) {
      add(take(1));
    }
  }

  void step_in_quotes() {
    if (rest_[0] == quote_) {
      take(1);
      quote_ = 0;
    } else if (quote_ == '"' && at_escape() && next_is("\"", 1) && !next_is(" \n", 2) && rest_.size() > 2) {
      add(take(2).substr(1));
    } else if (quote_ == '\'' || !fill_variable()) {
      add(take(1));
    }
  }

  /// $name, ${name} or %name%.
  bool fill_variable() {
    if (!next_is("$%") || (words_.empty() && !word_)) return false;
    const size_t start = rest_.starts_with("${") ? 2 : 1;
    const size_t end = std::min(rest_.find_first_not_of(variable_letters, start), rest_.size());
    const auto value = variables_.find(std::string(rest_.substr(start, end - start)));
    const bool closes = start == 2 || next_is("%");
    if (value == variables_.end() || (closes && !next_is("}%", end))) return false;
    filled_in_ += value->second.size();
    if (filled_in_ > most_filled_in) fail("The script's variables come to more than 1 MiB.");
    add(value->second);
    take(closes ? end + 1 : end);
    return true;
  }

  void end_word() {
    if (word_) words_.push_back(*std::exchange(word_, std::nullopt));
  }

  void end_command() {
    end_word();
    if (words_.empty()) return;
    const std::string first = ascii_lowercase(words_[0]);
    const bool declares = first == "export" || first == "set";
    if (words_.size() == 3 && first.starts_with('$') && words_[1] == "=") {
      variables_[words_[0].substr(1)] = words_[2];
      is_powershell_ = true;
    }
    const std::string line = join({words_.begin() + (declares ? 1 : 0), words_.end()}, " ");
    const size_t end = line.find_first_not_of(variable_letters);
    if ((declares || words_.size() == 1) && end != std::string::npos && line[end] == '=')
      variables_[line.substr(0, end)] = line.substr(end + 1);
    commands_.push_back(std::exchange(words_, {}));
  }

  std::string_view rest_;
  char quote_ = 0;
  bool is_powershell_ = false;
  std::optional<std::string> word_;
  std::vector<std::string> words_;
  std::vector<std::vector<std::string>> commands_;
  std::map<std::string, std::string> variables_{{"HOME", "~"}};
  size_t filled_in_ = 0;
};

}  // namespace

std::vector<std::vector<std::string>> split_commands(const std::string& text) { return Splitter(text).split(); }

std::vector<std::string> split_words(const std::string& text) {
  std::vector<std::string> words;
  for (const auto& command : split_commands(boost::replace_all_copy(text, "\u00a0", " ")))
    std::ranges::copy(command, std::back_inserter(words));
  return words;
}

}  // namespace gesso::import
