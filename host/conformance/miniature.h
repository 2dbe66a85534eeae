#pragma once

#include "config/config.h"
#include "conformance/suite.h"

namespace gesso::conformance {

/// A folder with a family's miniature in random weights, four images, a rejected one for each, and a config for one
/// step on them.
class Miniature {
 public:
  Miniature(const Suite& suite, const std::string& family);

  fs::path config_file() const { return folder_ / "gesso.toml"; }
  /// A path in the folder that has not been given out before.
  fs::path unused(const std::string& stem) { return folder_ / concat(stem, "-", ++names_); }

  /// `changes` are by dotted keys. Each config has a run folder of its own.
  Config config(const Json& changes);

  /// The change that makes a config run in plain ATen, which the others are compared with.
  Json plain() const;

 private:
  Catalog& catalog_;
  fs::path folder_;
  int64_t names_ = 0;
};

/// Runs `checks` on a miniature of the first family that is there, or that `suits`, for a component that needs any.
void on_any_miniature(Suite& suite, const std::function<void(Miniature&)>& checks,
                      const std::function<bool(Miniature&)>& suits = {});

/// Both objects' keys; the second wins.
Json with(Json settings, const Json& more);

}  // namespace gesso::conformance
