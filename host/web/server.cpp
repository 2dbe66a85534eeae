#include "web/server.h"

#include <fcntl.h>
#include <gesso/log.h>
#include <httplib.h>
#include <poll.h>

#include "files/descriptor.h"
#include "report/progress.h"
#include "util/json.h"
#include "util/text.h"

namespace gesso::web {
namespace {

constexpr size_t largest_head = 32 << 10;
constexpr size_t largest_json = 2 << 20;
constexpr size_t largest_upload = 128 << 20;
constexpr double seconds_for_head = 10;
constexpr int patience = 30'000;  // milliseconds
constexpr size_t threads = 16;

/// cpp-httplib reads a request's head without any limit, so it gets a stream that ends.
class BoundedStream final : public httplib::Stream {
 public:
  explicit BoundedStream(int socket) : socket_(socket) {}

  void allow_body(size_t bytes) {
    left_ = bytes;
    in_head_ = false;
  }

  bool is_readable() const override {
    return ready(POLLIN, in_head_ ? static_cast<int>(1000 * (seconds_for_head - age_.seconds())) : patience);
  }
  bool is_writable() const override { return ready(POLLOUT, patience); }

  ssize_t read(char* bytes, size_t size) override {
    const ssize_t count = left_ > 0 && is_readable() ? recv(socket_, bytes, std::min(size, left_), 0) : -1;
    left_ -= std::max<ssize_t>(count, 0);
    return count;
  }

  ssize_t write(const char* bytes, size_t size) override {
    return is_writable() ? send(socket_, bytes, size, MSG_NOSIGNAL | MSG_DONTWAIT) : -1;
  }
  void get_remote_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  void get_local_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  int socket() const override { return socket_; }

  /// Closing with bytes unread would reset the connection, and the client might never see the answer.
  void drain() const {
    shutdown(socket_, SHUT_WR);
    std::array<char, 1 << 16> bytes;
    for (const Stopwatch watch; watch.seconds() < 1 && ready(POLLIN, 100);) {
      if (recv(socket_, bytes.data(), bytes.size(), 0) <= 0) return;
    }
  }

 private:
  bool ready(short event, int milliseconds) const {
    pollfd wanted{.fd = socket_, .events = event};
    return milliseconds > 0 && poll(&wanted, 1, milliseconds) > 0;
  }

  int socket_;
  size_t left_ = largest_head;
  bool in_head_ = true;
  Stopwatch age_;
};

size_t largest_body(const httplib::Request& request) {
  return request.path == "/api/upload" ? largest_upload : largest_json;
}

/// One request a connection, so a refused body is never read as the next request.
class BoundedServer final : public httplib::Server {
  bool process_and_close_socket(int socket) override {
    BoundedStream stream(socket);
    bool closed = false;
    const bool answered = process_request(stream, /*close_connection=*/true, closed, [&](httplib::Request& request) {
      stream.allow_body(largest_body(request));
      // The library would choose Brotli at its slowest, which takes seconds for a large dataset's list.
      const bool takes_gzip = request.get_header_value("Accept-Encoding").find("gzip") != std::string::npos;
      request.headers.erase("Accept-Encoding");
      if (takes_gzip) request.set_header("Accept-Encoding", "gzip");
    });
    stream.drain();
    close(socket);
    return answered;
  }
};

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

  void check(const httplib::Request& request) const {
    const std::vector<std::string> cookies = split(request.get_header_value("Cookie"), ";");
    if (!is_same(request.get_param_value("token"), token_) &&
        !is_same(request.get_header_value("Authorization"), "Bearer " + token_) &&
        std::ranges::none_of(cookies, [&](const std::string& one) { return is_same(one, cookie()); }))
      throw Refusal(401, "The token is missing or wrong. Open the address that `gesso serve` printed.");

    const std::string host = request.get_header_value("Host");
    if (!is_own(without_port(host)) && !is_proxy(without_port(host)))
      throw Refusal(403,
                    "This server does not go by that name. Start it with --allow-host " + without_port(host) + ".");
    const std::string origin = request.get_header_value("Origin");
    const std::string from = origin.substr(origin.find("://") == std::string::npos ? 0 : origin.find("://") + 3);
    if (request.has_header("Origin") && from != host && !is_proxy(without_port(from)))
      throw Refusal(403, "The request comes from another site. For a proxy, start the server with --allow-host.");

    if (request.has_header("Transfer-Encoding") || request.has_header("Content-Encoding") ||
        request.is_multipart_form_data())
      throw Refusal(415, "Send the body as it is, with a Content-Length.");
    if (request.get_header_value<uint64_t>("Content-Length") > largest_body(request))
      throw Refusal(413, concat("The request is larger than ", largest_body(request) >> 20, " MiB."));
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

void send_file(const Reply& reply, httplib::Response& response) {
  const auto file = std::make_shared<Descriptor>(reply.file, O_RDONLY);
  if (!reply.type.starts_with("image/")) response.set_header("Content-Disposition", "attachment");
  response.set_content_provider(
      fs::file_size(reply.file), reply.type, [file](size_t offset, size_t length, httplib::DataSink& sink) {
        std::string bytes(std::min<size_t>(length, 1 << 20), '\0');
        const ssize_t count = pread(file->number(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
        return count > 0 && sink.write(bytes.data(), count);
      });
}

/// Returns whether `work` threw.
bool answer_errors(httplib::Response& response, const std::function<void()>& work) {
  const auto refuse = [&](int status, const char* message) {
    response.status = status;
    response.set_content(to_text({{"error", message}}), "application/json");
  };
  try {
    work();
    return false;
  } catch (const Refusal& refusal) {
    refuse(refusal.status, refusal.what());
  } catch (const std::exception& error) {
    refuse(400, error.what());
  }
  return true;
}

}  // namespace

void serve(const Door& door, const std::function<Reply(const Request&)>& answer) {
  BoundedServer server;
  server.new_task_queue = [] { return new httplib::ThreadPool(threads); };
  server.set_socket_options([](int socket) {  // the library's own would let two servers share a port
    const int yes = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  });
  Door bound = door;
  bound.port = door.port == 0 ? server.bind_to_any_port(door.host)
                              : (server.bind_to_port(door.host, door.port) ? door.port : -1);
  if (bound.port < 0)
    fail("Cannot listen on ", door.host, " at port ", door.port, ". Choose another with --port, or check --host.");
  const std::string token = new_token();
  const Guard guard(bound, token);

  server.set_default_headers(
      {{"Content-Security-Policy", "default-src 'self'; frame-ancestors 'none'; base-uri 'none'"},
       {"Cross-Origin-Resource-Policy", "same-origin"},
       {"X-Content-Type-Options", "nosniff"},
       {"Referrer-Policy", "same-origin"}});
  server.set_pre_routing_handler([&](const httplib::Request& request, httplib::Response& response) {
    using enum httplib::Server::HandlerResponse;
    return answer_errors(response, [&] { guard.check(request); }) ? Handled : Unhandled;
  });
  const auto handle = [&](const httplib::Request& request, httplib::Response& response) {
    answer_errors(response, [&] {
      const Reply reply = answer({.method = request.method,
                                  .path = request.path,
                                  .query = {request.params.begin(), request.params.end()},
                                  .body = request.body});
      if (reply.status != 200) response.status = reply.status;
      response.set_header("Cache-Control", reply.type == "image/png" ? "private, max-age=3600" : "no-store");
      if (request.path == "/") response.set_header("Set-Cookie", guard.cookie() + "; HttpOnly; SameSite=Lax");
      reply.file.empty() ? response.set_content(reply.body, reply.type) : send_file(reply, response);
    });
  };
  server.Get(".*", handle).Post(".*", handle);

  const bool on_all = door.host == "0.0.0.0" || door.host == "::";
  const std::string shown =
      on_all ? "127.0.0.1" : (door.host.find(':') != std::string::npos ? concat("[", door.host, "]") : door.host);
  std::cout << "http://" << shown << ":" << bound.port << "/?token=" << token << '\n' << std::flush;
  log::info("Open that address. Ctrl-C ends the server; runs go on without it.");
  if (!door.host.starts_with("127.") && door.host != "localhost" && door.host != "::1")
    log::warn(
        "Other machines can reach this server, and it does not encrypt. Put it behind a proxy with HTTPS, or an SSH "
        "tunnel.");
  server.listen_after_bind();
}

}  // namespace gesso::web
