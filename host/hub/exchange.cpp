#include "hub/exchange.h"

#include <boost/algorithm/string/replace.hpp>

#include <algorithm>

#include "hub/account.h"
#include "hub/retry.h"

namespace gesso {
namespace {

/// The hub's own words. A storage server answers in XML, which repeats the signature of the address.
std::string reason_in(const HttpResponse& response) {
  constexpr size_t longest = 300;
  std::string reason;
  if (const auto header = response.headers.find("x-error-message"); header != response.headers.end()) {
    reason = header->second;
  } else if (response.body.size() < 10 * longest) {
    const Json answer = parse_json_or_null(response.body);
    if (answer.contains("error") && answer["error"].is_string()) reason = answer["error"];
  }
  if (const std::string token = hub_token(); !token.empty()) boost::replace_all(reason, token, "***");
  std::ranges::replace_if(reason, [](unsigned char letter) { return letter < ' '; }, ' ');
  return reason.empty() ? "" : ": " + reason.substr(0, longest);
}

}  // namespace

HttpResponse exchange_with_hub(const HttpRequest& request, const std::string& what) {
  for (Retry retry(what, "");;) {
    HttpResponse response = http(request);
    if (!retry.after(response)) return response;
  }
}

HttpResponse require_accepted(HttpResponse response, const std::string& what) {
  const int64_t status = response.status;
  if (status / 100 == 2 && response.failure.empty()) return response;
  const bool has_status = status >= 300 || response.failure.empty();
  const std::string message = concat(
      "Cannot ", what, " (", has_status ? concat("status ", status, reason_in(response)) : response.failure, ").");
  if (status / 100 != 4 || status == 408 || status == 429) fail(message);
  const bool by_hub = response.url.starts_with(hub_endpoint() + "/");
  throw HubRefusal(message + (by_hub && (status == 401 || status == 403)
                                  ? " Check output.hub.repo, and that HF_TOKEN is a token with write access to it."
                                  : ""));
}

HttpResponse post_to_hub(const std::string& url, std::string body, const std::string& type, const std::string& what) {
  const HttpRequest request{.url = url,
                            .token = url.starts_with(hub_endpoint() + "/") ? hub_token() : "",
                            .body = std::move(body),
                            .content_type = type};
  return require_accepted(exchange_with_hub(request, what), what);
}

Json json_of(const HttpResponse& response) { return parse_json(response.body, "The hub's answer"); }

}  // namespace gesso
