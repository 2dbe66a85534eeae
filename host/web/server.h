#pragma once

#include <gesso/error.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "files/paths.h"

/// `gesso serve`. The page itself is in share/web.
namespace gesso::web {

struct Request {
  std::string method, path;
  std::map<std::string, std::string> query;
  std::string_view body;
};

struct Reply {
  int status = 200;
  std::string type = "application/json";
  std::string body;
  fs::path file;  ///< sent in place of `body`; as a download, unless it is an image
};

/// An `Error` with an HTTP status of its own. Any other is answered with 400.
struct Refusal : Error {
  Refusal(int code, const std::string& message) : Error(message), status(code) {}
  int status;
};

struct Door {
  std::string host;
  int port = 0;
  std::vector<std::string> allowed_hosts;
};

/// Prints the address with a new token, and answers until the process ends. `answer` runs on several threads, and sees
/// only requests of a bounded size that have the token, an allowed Host and the page's own Origin.
void serve(const Door& door, const std::function<Reply(const Request&)>& answer);

}  // namespace gesso::web
