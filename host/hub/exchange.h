#pragma once

#include <gesso/error.h>

#include "hub/http.h"
#include "util/json.h"

/// The requests that a push is made of. `what` completes "Cannot ...", as in "push cat.safetensors".
namespace gesso {

/// The hub has said no, and will again: as opposed to a failure that may pass.
struct HubRefusal : Error {
  using Error::Error;
};

/// Asks again while the failure is one that may pass. Returns the last answer, whatever its status.
HttpResponse exchange_with_hub(const HttpRequest& request, const std::string& what);

/// An `Error` with the server's reason, unless the answer is a success. It has neither the token nor a signed address.
HttpResponse require_accepted(HttpResponse response, const std::string& what);

/// Posts, and requires success. The token goes along only if the address is the hub's own.
HttpResponse post_to_hub(const std::string& url, std::string body, const std::string& type, const std::string& what);

Json json_of(const HttpResponse& response);

}  // namespace gesso
