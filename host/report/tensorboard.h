#pragma once

#include <map>
#include <string>

#include "files/paths.h"

namespace gesso {

/// A new event file in a folder. Each event is written at once. A failure is an `Error`.
class Tensorboard {
 public:
  explicit Tensorboard(const fs::path& folder);

  /// Tells readers to drop what earlier events hold from this step on.
  void restart_at(int64_t step) const;
  void add_scalars(int64_t step, const std::map<std::string, double>& values) const;
  void add_png(int64_t step, const std::string& tag, std::string_view bytes) const;

 private:
  void append(const std::string& event) const;

  fs::path file_;
};

}  // namespace gesso
