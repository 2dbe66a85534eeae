#include "web/server.h"

#include <arpa/inet.h>
#include <gesso/log.h>

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <random>

#include "util/text.h"
#include "web/listener.h"

namespace gesso::web {
namespace {

constexpr size_t largest_json = 2 << 20;
constexpr size_t largest_upload = 128 << 20;

std::string new_token() {
  std::random_device source("/dev/urandom");
  std::ostringstream token;
  for (int i = 0; i < 6; ++i) token << std::hex << std::setfill('0') << std::setw(8) << source();
  return token.str();
}

/// In a time that does not tell how much of it is right.
bool is_same(std::string_view given, std::string_view token) {
  unsigned difference = given.size() == token.size() ? 0 : 1;
  for (size_t i = 0; i < std::min(given.size(), token.size()); ++i) difference |= given[i] ^ token[i];
  return difference == 0;
}

std::string without_port(const std::string& host) {
  return ascii_lowercase(host.starts_with('[') ? host.substr(1, host.find(']') - 1) : host.substr(0, host.find(':')));
}

class Guard {
 public:
  Guard(Door door, std::string token) : door_(std::move(door)), token_(std::move(token)) {}

  /// Browsers send cookies to every port of a host, so each server has a name of its own.
  std::string cookie() const { return concat("gesso-", door_.port, "=", token_); }

  void check(const Head& head) const {
    const std::vector<std::string> cookies = split(head.header("cookie"), ";");
    if (!is_same(head.query.contains("token") ? head.query.at("token") : "", token_) &&
        !is_same(head.header("authorization"), "Bearer " + token_) &&
        std::ranges::none_of(cookies, [&](const std::string& one) { return is_same(one, cookie()); }))
      throw Refusal(401, "The token is missing or wrong. Open the address that `gesso serve` printed.");

    const std::string host = head.header("host");
    if (!is_own(without_port(host)) && !is_proxy(without_port(host)))
      throw Refusal(403,
                    "This server does not go by that name. Start it with --allow-host " + without_port(host) + ".");
    const std::string origin = head.header("origin");
    const std::string from = origin.substr(origin.find("://") == std::string::npos ? 0 : origin.find("://") + 3);
    if (head.headers.contains("origin") && from != host && !is_proxy(without_port(from)))
      throw Refusal(403, "The request comes from another site. For a proxy, start the server with --allow-host.");

    if (head.headers.contains("transfer-encoding") || head.headers.contains("content-encoding") ||
        head.header("content-type").starts_with("multipart/form-data"))
      throw Refusal(415, "Send the body as it is, with a Content-Length.");
    if (const size_t largest = head.path == "/api/upload" ? largest_upload : largest_json; head.body_size > largest)
      throw Refusal(413, concat("The request is larger than ", largest >> 20, " MiB."));
  }

 private:
  /// Only a name can be made to point here from another site, so any address will do when listening on all.
  bool is_own(const std::string& name) const {
    in6_addr address{};
    const bool numeric =
        inet_pton(AF_INET, name.c_str(), &address) == 1 || inet_pton(AF_INET6, name.c_str(), &address) == 1;
    return name == "localhost" || name == "127.0.0.1" || name == "::1" || name == ascii_lowercase(door_.host) ||
           (numeric && (door_.host == "0.0.0.0" || door_.host == "::"));
  }

  bool is_proxy(const std::string& name) const {
    return std::ranges::any_of(door_.allowed_hosts,
                               [&](const std::string& allowed) { return without_port(allowed) == name; });
  }

  Door door_;
  std::string token_;
};

Response answer_guarded(const Guard& guard, const std::function<Reply(const Request&)>& answer, const Head& head,
                        const ReadBody& read_body) {
  guard.check(head);
  const std::string body = read_body();
  Response response{.reply = answer({.method = head.method, .path = head.path, .query = head.query, .body = body})};
  const Reply& reply = response.reply;
  response.headers["Cache-Control"] = reply.type == "image/png" ? "private, max-age=3600" : "no-store";
  if (head.path == "/") response.headers["Set-Cookie"] = guard.cookie() + "; HttpOnly; SameSite=Lax";
  if (!reply.file.empty() && !reply.type.starts_with("image/")) response.headers["Content-Disposition"] = "attachment";
  return response;
}

}  // namespace

void serve(const Door& door, const std::function<Reply(const Request&)>& answer) {
  const Listener listener(door.host, door.port);
  Door bound = door;
  bound.port = listener.port();
  const std::string token = new_token();
  const Guard guard(bound, token);

  const bool on_all = door.host == "0.0.0.0" || door.host == "::";
  const std::string shown =
      on_all ? "127.0.0.1" : (door.host.find(':') != std::string::npos ? concat("[", door.host, "]") : door.host);
  std::cout << "http://" << shown << ":" << bound.port << "/?token=" << token << '\n' << std::flush;
  log::info("Open that address. Ctrl-C ends the server; runs go on without it.");
  if (!door.host.starts_with("127.") && door.host != "localhost" && door.host != "::1")
    log::warn(
        "Other machines can reach this server, and it does not encrypt. Put it behind a proxy with HTTPS, or an SSH "
        "tunnel.");
  listener.serve({{"Content-Security-Policy", "default-src 'self'; frame-ancestors 'none'; base-uri 'none'"},
                  {"Cross-Origin-Resource-Policy", "same-origin"},
                  {"X-Content-Type-Options", "nosniff"},
                  {"Referrer-Policy", "same-origin"}},
                 [&](const Head& head, const ReadBody& read) { return answer_guarded(guard, answer, head, read); });
}

}  // namespace gesso::web
