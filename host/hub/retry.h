#pragma once

#include "hub/http.h"

namespace gesso {

/// When to ask the hub again, by huggingface_hub's rules: five more times, after a pause of 1 s that doubles up to 8,
/// or as long as the server says.
class Retry {
 public:
  explicit Retry(const std::string& what, const char* verb = "get ") : what_(verb + what) {}

  /// Returns whether to ask again, after the pause. A stop signal ends that.
  bool after(const HttpResponse& response);
  /// The count starts again, since the last try got further.
  void forgive() { failures_ = 0; }

 private:
  std::string what_;
  int failures_ = 0;
};

}  // namespace gesso
