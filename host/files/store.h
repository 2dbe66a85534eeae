#pragma once

#include <string>

#include "files/paths.h"

namespace gesso {

/// A folder of files by relative names. This one is local; others fetch a file when it is first needed.
class Store {
 public:
  explicit Store(fs::path root) : root_(std::move(root)) {}
  virtual ~Store() = default;

  /// Where a file is, or would be once fetched.
  fs::path path(const std::string& name) const { return name.empty() ? root_ : root_ / name; }

  virtual bool has(const std::string& name) { return fs::exists(path(name)); }
  virtual fs::path fetch(const std::string& name) { return path(name); }

 protected:
  void move_root(fs::path root) { root_ = std::move(root); }

 private:
  fs::path root_;
};

}  // namespace gesso
