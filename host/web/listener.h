#pragma once

#include <memory>

#include "web/server.h"

/// HTTP/1.1 on Boost.Beast. A connection carries one request, so a refused body is never read as the next request.
namespace gesso::web {

using Headers = std::map<std::string, std::string>;

/// What comes before a request's body, decoded. Of a repeated name, the first counts.
struct Head {
  std::string method, path;
  std::map<std::string, std::string> query;
  Headers headers;  ///< by their names in lower case
  uint64_t body_size = 0;

  std::string header(const std::string& name) const { return headers.contains(name) ? headers.at(name) : ""; }
};

struct Response {
  Reply reply;
  Headers headers;
};

/// It reads a body of any size, so check the head first.
using ReadBody = std::function<std::string()>;
using Handler = std::function<Response(const Head&, const ReadBody&)>;

class Listener {
 public:
  /// Port 0 takes a free one.
  Listener(const std::string& host, int port);

  int port() const;

  /// Every response gets `headers`. `handler` runs on several threads. What it throws is answered as a JSON error.
  [[noreturn]] void serve(const Headers& headers, const Handler& handler) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace gesso::web
