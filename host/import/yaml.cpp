// yaml-cpp's events become Json directly. Its own nodes share what an alias names, so their size is known too late.

#include "import/yaml.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <map>
#include <optional>
#include <set>
#include <sstream>

#include "util/text.h"

namespace gesso::import {
namespace {

constexpr size_t deepest = 64;
constexpr size_t most_values = 20'000;
constexpr size_t most_bytes = 4'000'000;

template <class Number>
std::optional<Number> whole_of(std::string_view text) {
  Number value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

Json typed(const std::string& text) {
  static const std::set<std::string> yes{"true", "True", "TRUE", "yes", "Yes", "YES", "on", "On", "ON"};
  static const std::set<std::string> no{"false", "False", "FALSE", "no", "No", "NO", "off", "Off", "OFF"};
  if (yes.contains(text) || no.contains(text)) return yes.contains(text);
  if (ascii_lowercase(text) == ".inf") return "inf";  // JSON has no such number
  if (text.find_first_not_of("0123456789_.eE+-") != std::string::npos || text.starts_with('_')) return text;
  std::string digits = text.substr(text.starts_with('+') ? 1 : 0);
  std::erase(digits, '_');
  // A name such as 007 keeps its zeros.
  if (digits.size() > 1 && digits[0] == '0' && digits[1] != '.') return text;
  if (const auto integer = whole_of<int64_t>(digits)) return *integer;
  const auto number = whole_of<double>(digits);
  return number ? Json(*number) : Json(text);
}

/// yaml-cpp gives the escapes \N and \_ as one byte of Latin-1.
std::string as_utf8(const std::string& text) {
  std::string result;
  int64_t awaited = 0;
  for (const char letter : text) {
    const int ones = std::countl_one(static_cast<unsigned char>(letter));
    if (ones == 1 && awaited <= 0) result += '\xc2';
    awaited = ones == 1 ? awaited - 1 : ones - 1;
    result += letter;
  }
  return result;
}

class Builder final : public YAML::EventHandler {
 public:
  explicit Builder(std::string name) : name_(std::move(name)) {}

  Json take() { return std::exchange(document_, {}); }

  void OnDocumentStart(const YAML::Mark& /*mark*/) override { anchors_.clear(); }
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { add(leaf(mark, nullptr, 0), anchor); }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    const bool is_key = !open_.empty() && open_.back().node.value.is_object() && !open_.back().key;
    const bool is_text = is_key || tag == "!" || tag == "tag:yaml.org,2002:str";
    add(leaf(mark, is_text ? Json(as_utf8(text)) : typed(as_utf8(text)), text.size()), anchor);
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    line_ = mark.line + 1;
    const auto named = anchors_.find(anchor);
    if (named == anchors_.end()) refuse("an alias inside its own anchor");
    count(named->second);
    add(named->second, YAML::NullAnchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open_.push_back({.node = leaf(mark, Json::array(), 0), .anchor = anchor});
  }

  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open_.push_back({.node = leaf(mark, Json::object(), 0), .anchor = anchor});
  }

  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Node {
    Json value;
    size_t values = 1, bytes = 0, depth = 1;
  };

  struct Open {
    Node node;
    YAML::anchor_t anchor = YAML::NullAnchor;
    std::optional<std::string> key;  ///< that waits for its value
  };

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... what) const {
    fail(name_, " has ", what..., " at line ", line_, ". Check that it is the right file.");
  }

  void count(const Node& node) {
    values_ += node.values;
    bytes_ += node.bytes;
    if (open_.size() + node.depth > deepest) refuse("YAML that is nested more than ", deepest, " deep");
    if (values_ > most_values) refuse("more than ", most_values, " YAML values, with those of its aliases,");
    if (bytes_ > most_bytes) refuse("more than 4 MB of YAML, with that of its aliases,");
  }

  Node leaf(const YAML::Mark& mark, Json value, size_t bytes) {
    line_ = mark.line + 1;
    Node node{.value = std::move(value), .bytes = bytes};
    count(node);
    return node;
  }

  void close() {
    Open done = std::move(open_.back());
    open_.pop_back();
    add(std::move(done.node), done.anchor);
  }

  /// A table's own keys win, and then the earlier of those that it merges.
  void merge(Json& table, const Json& others) const {
    for (const Json& other : others.is_array() ? others : Json::array({others})) {
      if (!other.is_object()) refuse("a << that names no table");
      for (const auto& [key, value] : other.items()) {
        if (!table.contains(key)) table[key] = value;
      }
    }
  }

  void add(Node node, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) anchors_[anchor] = node;
    if (open_.empty()) {
      document_ = std::move(node.value);
      return;
    }
    auto& [parent, unused, key] = open_.back();
    parent.values += node.values;
    parent.bytes += node.bytes;
    parent.depth = std::max(parent.depth, node.depth + 1);
    if (parent.value.is_array()) return parent.value.push_back(std::move(node.value));
    if (!key) {
      if (node.value.is_structured()) refuse("a list or a table in place of a key");
      key = node.value.is_string() ? node.value.get<std::string>() : to_text(node.value);
    } else if (const std::string name = *std::exchange(key, std::nullopt); name == "<<") {
      merge(parent.value, node.value);
    } else {
      parent.value[name] = std::move(node.value);
    }
  }

  std::string name_;
  Json document_;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, Node> anchors_;
  size_t values_ = 0, bytes_ = 0;
  int line_ = 0;
};

}  // namespace

Json parse_yaml(const std::string& text, const std::string& name) {
  // yaml-cpp lets an open quote pass if the text ends with a line end.
  std::istringstream stream(text + "\n#");
  Builder builder(name);
  try {
    YAML::Parser parser(stream);
    parser.HandleNextDocument(builder);
    Json document = builder.take();
    // A last --- opens an empty one.
    if (parser.HandleNextDocument(builder) && (!builder.take().is_null() || parser.HandleNextDocument(builder)))
      fail(name, " has more than one YAML document. Keep one, and indent no line less than its first.");
    return document;
  } catch (const YAML::Exception& error) {
    const auto line = std::min<int64_t>(error.mark.line + 1, std::ranges::count(text, '\n'));
    fail(name, " is not valid YAML: ", error.msg, " at line ", std::max<int64_t>(line, 1),
         ". Check its quotes, and that it is indented with spaces.");
  }
}

}  // namespace gesso::import
