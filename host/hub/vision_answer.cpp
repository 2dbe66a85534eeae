#include "hub/vision_answer.h"

#include <boost/algorithm/string/replace.hpp>

#include <algorithm>
#include <array>

#include "util/printable.h"
#include "util/system.h"
#include "util/text.h"

namespace gesso {
namespace {

constexpr size_t longest_quotation = 300;

const Json& member(const Json& object, const char* name) {
  static const Json none;
  return object.contains(name) ? object[name] : none;
}

std::string text_in(const Json& object, const char* name) {
  return member(object, name).is_string() ? object[name].get<std::string>() : "";
}

std::string on_one_line(std::string text) {
  std::ranges::replace_if(text, [](unsigned char letter) { return letter < ' ' || letter == 0x7f; }, ' ');
  return join(split(text, " "), " ");
}

std::string excerpt(const std::string& text) { return printable(without_secrets(text).substr(0, longest_quotation)); }

/// It is a text, or a list of parts.
std::string content_of(const Json& message) {
  if (!member(message, "content").is_array()) return text_in(message, "content");
  std::string text;
  for (const Json& part : message["content"]) text += text_in(part, "type") == "text" ? text_in(part, "text") : "";
  return text;
}

/// A server that does not know the model's marks leaves its thinking in the answer. The opening one may have been part
/// of the prompt.
std::string without_thinking(std::string text) {
  constexpr std::array<std::array<std::string_view, 2>, 4> marks{
      {{"<think>", "</think>"}, {"<thinking>", "</thinking>"}, {"[THINK]", "[/THINK]"}, {"◁think▷", "◁/think▷"}}};
  for (const auto& [opening, closing] : marks) {
    if (const size_t end = text.rfind(closing); end != std::string::npos) text.erase(0, end + closing.size());
    if (const size_t start = text.find(opening); start != std::string::npos) text.resize(start);
  }
  for (const char* mark : {"<answer>", "</answer>", "<|begin_of_box|>", "<|end_of_box|>"})
    boost::replace_all(text, mark, "");
  return text;
}

bool reads_as_refusal(const std::string& text) {
  const std::string plain = boost::replace_all_copy(ascii_lowercase(text), "’", "'");
  return std::ranges::any_of(
      std::array{"i'm sorry", "i am sorry", "sorry, ", "i apologize", "i can't", "i cannot", "i won't", "i will not",
                 "i'm unable", "i am unable", "i'm not able", "i am not able", "i don't see a", "as an ai"},
      [&](const char* start) { return plain.starts_with(start); });
}

}  // namespace

std::string caption_in(const Json& choice) {
  const Json& message = member(choice, "message");
  const std::string ending = text_in(choice, "finish_reason");
  const std::string content = content_of(message);
  std::string text = on_one_line(without_thinking(content));
  if (text.starts_with('"') && text.find('"', 1) == text.size() - 1) text = trim(text.substr(1, text.size() - 2));

  if (ending == "length" || ending == "abort") {
    throw NoAnswer(
        "the server cut the answer short. Raise its context length or its limit on tokens, or ask for less with "
        "--prompt.");
  }
  if (const std::string refusal = reads_as_refusal(text) ? text : text_in(message, "refusal");
      !refusal.empty() || ending == "content_filter") {
    throw NoAnswer(concat("the model refused", refusal.empty() ? "" : concat(" (", excerpt(refusal), ")"),
                          ". Try another model or --prompt, or write this caption yourself."));
  }
  if (!text.empty()) return text;
  const bool thought = without_thinking(content) != content || !text_in(message, "reasoning").empty() ||
                       !text_in(message, "reasoning_content").empty();
  throw NoAnswer(thought
                     ? "the answer has only the model's thinking. Use a model that does not think, or turn that off."
                     : "the answer is empty. Try another model or --prompt.");
}

std::string complaint_in(const Json& reply) {
  for (const std::string& text : {text_in(member(reply, "error"), "message"), text_in(reply, "error"),
                                  text_in(reply, "message"), text_in(reply, "detail")}) {
    if (!text.empty()) return excerpt(text);
  }
  return "";
}

}  // namespace gesso
