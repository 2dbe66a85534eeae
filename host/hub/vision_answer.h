#pragma once

#include <gesso/error.h>

#include "util/json.h"

namespace gesso {

/// This image gets no caption, but the next one may.
struct NoAnswer : Error {
  using Error::Error;
};

/// From one of a chat completion's "choices": on one line, and without the model's thinking. A `NoAnswer` if it is
/// empty, cut or a refusal.
std::string caption_in(const Json& choice);

/// What a server says of a failure, on one short line. Empty if it is not in any of the usual forms.
std::string complaint_in(const Json& reply);

}  // namespace gesso
