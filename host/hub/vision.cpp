#include "hub/vision.h"

#include <boost/algorithm/string/replace.hpp>

#include <algorithm>
#include <array>

#include "hub/base64.h"
#include "hub/retry.h"
#include "util/system.h"
#include "util/text.h"

namespace gesso {
namespace {

constexpr const char* key_variable = "GESSO_CAPTION_KEY";
constexpr const char* example = "such as http://localhost:11434/v1";
constexpr const char* usual_prompt =
    "Write a caption for this image, to train a text-to-image model. In one or two plain sentences, give the subject, "
    "what it does, the setting, the lighting and the style. Answer with the caption alone, and do not begin with "
    "\"This image\".";
/// Ollama's own is 1, at which small models invent things.
constexpr double temperature = 0.6;
/// A model may have to be loaded first, and may run on a CPU.
constexpr int64_t most_silent_seconds = 900;
constexpr int64_t most_errors_in_a_row = 10;

bool has_any(const std::string& text, std::initializer_list<const char*> parts) {
  return std::ranges::any_of(parts, [&](const char* part) { return text.find(part) != std::string::npos; });
}

/// What comes before /chat/completions. People also give a server's root, or a route of its own API.
std::string base_path(std::string path) {
  while (path.ends_with('/')) path.pop_back();
  const auto drop = [&](std::string_view end) {
    const bool found = path.ends_with(end);
    if (found) path.erase(path.size() - end.size());
    return found;
  };
  if (drop("/chat/completions")) return path;
  std::ignore = std::ranges::any_of(
      std::array{"/api/generate", "/api/chat", "/api/tags", "/api", "/completions", "/completion", "/models"}, drop);
  const auto is_version = [](const std::string& part) { return part[0] == 'v' && part[1] >= '0' && part[1] <= '9'; };
  return std::ranges::any_of(split(path, "/"), is_version) ? path : path + "/v1";
}

bool is_this_machine(const std::string& authority) {
  const std::string host = ascii_lowercase(authority.substr(0, authority.find(':')));
  return host == "localhost" || host == "0.0.0.0" || authority.starts_with("[::1]") ||
         (host.starts_with("127.") && host.find_first_not_of("0123456789.") == std::string::npos);
}

}  // namespace

VisionServer::VisionServer(const std::string& endpoint, std::string model, const std::string& prompt)
    : key_(trim(variable(key_variable))), model_(std::move(model)), prompt_(prompt.empty() ? usual_prompt : prompt) {
  std::string rest(trim(endpoint.substr(0, endpoint.find('#'))));
  const size_t after_scheme = rest.find("://");
  const std::string scheme = after_scheme == std::string::npos ? "http" : ascii_lowercase(rest.substr(0, after_scheme));
  if (after_scheme != std::string::npos) rest.erase(0, after_scheme + 3);
  query_ = rest.substr(std::min(rest.find('?'), rest.size()));
  rest.resize(rest.size() - query_.size());
  const std::string authority = rest.substr(0, rest.find('/'));
  if (authority.find('@') != std::string::npos)
    fail("--endpoint has a name or a password in it. Leave them out, and put the server's key in ", key_variable, ".");
  if ((scheme != "http" && scheme != "https") || authority.empty() || authority.starts_with(':'))
    fail("--endpoint is ", to_text(endpoint), ", but should be a server's address, ", example, ".");
  if (std::ranges::any_of(key_, [](char letter) { return letter <= ' '; }))
    fail(key_variable, " has a space or a line break in it, or is not ASCII. Set it to the key alone.");
  base_ = concat(scheme, "://", authority, base_path(rest.substr(authority.size())));
  is_local_ = is_this_machine(authority);
}

HttpRequest VisionServer::request_for(const std::string& route) const {
  return {.url = base_ + route + query_, .token = key_, .silent_seconds = most_silent_seconds, .direct = is_local_};
}

// There is no limit on tokens, since vLLM refuses one that its context cannot hold.
std::string VisionServer::describe(std::string_view png) {
  const Json content{{{"type", "text"}, {"text", prompt_}},
                     {{"type", "image_url"}, {"image_url", {{"url", "data:image/png;base64," + to_base64(png)}}}}};
  HttpRequest request = request_for("/chat/completions");
  request.body = to_text({{"model", model_},
                          {"messages", Json::array({{{"role", "user"}, {"content", content}}})},
                          {"temperature", temperature},
                          {"stream", false}});
  HttpResponse response = http(request);
  // These servers answer 500 to what they will never take.
  for (Retry retry("a caption from " + base_); response.status != 500 && retry.after(response);)
    response = http(request);
  if (response.status != 200 || !response.failure.empty()) explain(response);

  errors_in_a_row_ = 0;
  const Json reply = parse_json_or_null(response.body);
  if (!reply.contains("choices") || !reply["choices"].is_array()) {
    const std::string complaint = complaint_in(reply);
    fail(base_, "/chat/completions does not answer with a chat completion", complaint.empty() ? "" : ": ", complaint,
         ". Set --endpoint to the server's OpenAI-style address, ", example, ".");
  }
  return caption_in(reply["choices"].empty() ? Json() : reply["choices"][0]);
}

std::optional<std::vector<std::string>> VisionServer::models() const {
  HttpRequest request = request_for("/models");
  request.silent_seconds = 10;
  const Json reply = parse_json_or_null(http(request).body);
  if (!reply.contains("data")) return std::nullopt;
  std::vector<std::string> names;
  for (const Json& entry : reply["data"]) {
    if (entry.contains("id")) names.push_back(to_text(entry["id"]));
  }
  return names;
}

void VisionServer::explain(const HttpResponse& response) {
  if (response.unreachable)
    fail("Cannot connect to ", base_, " (", response.failure, "). Start the server, or check --endpoint and its port.");
  if (!response.failure.empty())
    fail("No answer came from ", base_, " (", response.failure, "). Check --endpoint, and the server's log.");
  const int64_t status = response.status;
  const std::string complaint = complaint_in(parse_json_or_null(boost::replace_all_copy(response.body, key_, "***")));
  const std::string said = concat("status ", status, complaint.empty() ? "" : ": ", complaint);
  if (status == 401 || status == 403) {
    fail(base_, key_.empty() ? " wants a key (" : " does not take the key (", said, "). Set ", key_variable,
         " to the server's API key.");
  }
  if (status / 100 == 3) {
    const auto location = response.headers.find("location");
    fail(base_, " redirects to ", location == response.headers.end() ? "another address" : to_text(location->second),
         ", and images are sent only where --endpoint says. Set it to that if you trust it.");
  }
  const std::string lower = ascii_lowercase(complaint);
  const bool about_model = has_any(lower, {"model"}) && has_any(lower, {"not found", "not exist"});
  if (status == 404 || status == 405 || about_model) {
    const auto names = models();
    if (!about_model && (!names || std::ranges::count(*names, to_text(model_)) > 0))
      fail(base_, " has no /chat/completions (", said, "). Set --endpoint to its OpenAI-style address, ", example, ".");
    fail(base_, " has no model ", to_text(model_), " (", said, "). Load it there",
         names && !names->empty() ? ", or set --model to one of: " + join_some(*names, 20) : "", ".");
  }
  if (has_any(lower, {"mmproj", "not a multimodal", "required for image input"}) ||
      (has_any(lower, {"not support"}) && has_any(lower, {"image", "vision", "multimodal"}))) {
    fail(to_text(model_), " at ", base_, " takes no images (", said,
         "). Use a vision model; llama.cpp also needs its --mmproj file.");
  }
  if (status > 500 || status == 429 || ++errors_in_a_row_ == most_errors_in_a_row)
    fail(base_, " keeps failing (", said, "). Check the server's log, and run the command again.");
  throw NoAnswer(concat("the server failed (", said, ")."));
}

}  // namespace gesso
