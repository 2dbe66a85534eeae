#pragma once

#include "hub/http.h"

namespace gesso {

/// When to ask the hub again, by huggingface_hub's rules: five more times, after a pause of 1 s that doubles up to 8,
/// or as long as the server says.
class Retry {
 public:
  explicit Retry(std::string what) : what_(std::move(what)) {}

  /// Returns whether to ask again, after the pause. A stop signal ends that.
  bool after(const HttpResponse& response);
  /// The count starts again, since the last try got further.
  void forgive() { failures_ = 0; }

 private:
  std::string what_;
  int failures_ = 0;
};

}  // namespace gesso
