#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace gesso {

struct HttpRequest {
  std::string url;
  std::string token;  ///< sent as a bearer token, and never to another host after a redirect
  bool head_only = false;
  int64_t from_byte = 0;
  std::string body;  ///< if there is one, it is posted, and no redirect is followed
  std::string content_type = "application/json";
  int64_t most_seconds = 0;  ///< 0 for no limit. A stop signal breaks off only a request that has none
  /// If it is set, `send_size` bytes are put, and no redirect is followed. It fills in each piece of them.
  std::function<void(int64_t offset, char* bytes, int64_t count)> send;
  int64_t send_size = 0;
  /// Receives a successful response's body piece by piece, with the status. Unset, the body is kept in the response.
  std::function<void(int64_t status, std::string_view piece)> receive;
  int64_t silent_seconds = 120;      ///< after which a server that sends nothing is given up
  bool direct = false;               ///< whether to pass by any proxy that the environment names
  std::vector<std::string> headers;  ///< more lines, as "Name: value"
};

struct HttpResponse {
  int64_t status = 0;
  std::map<std::string, std::string> headers;  ///< of all redirects, the last winning; names are in lower case
  std::string url;                             ///< that answered, after the redirects
  std::string body;
  std::string failure;                     ///< why the transfer broke off; empty if it did not
  bool unreachable = false, lost = false;  ///< whether no connection was made; whether one was cut or fell silent
  int64_t retry_after = 0;                 ///< in seconds
};

HttpResponse http(const HttpRequest& request);

}  // namespace gesso
