#pragma once

#include <functional>
#include <mutex>

#include "web/roots.h"

namespace gesso {
class Catalog;
}

namespace gesso::web {

/// What stands behind the page's form. Settings are a config as JSON.
class Form {
 public:
  /// `flags` are the server's own for plugins, which each child gets too.
  Form(const Roots& roots, Catalog& catalog, std::vector<std::string> flags);

  /// The host's options by table, and those of each plugin.
  const Json& schema() const { return schema_; }

  struct Checked {
    std::string toml;  ///< with absolute paths
    fs::path folder;   ///< of the run; never one that is in use
  };

  /// A `Refusal` if a path is outside the roots.
  Checked check(Json settings) const;

  /// From `gesso plan`: "toml", "warnings", the "plan" if there is one, and an "error" with its "key" if it is refused.
  Json plan(const Checked& checked) const;

  /// The "images" with their buckets, crops and captions, and the "excluded" files.
  Json dataset(const Checked& checked) const;

  /// `action` is "edit", "replace" or "undo". The request has the "settings", and what that action needs.
  Json change_captions(const std::string& action, const Json& request) const;

  /// The "settings" in a config of Gesso's or of another trainer's, and for those a "report".
  Json import(const std::string& text, const fs::path& file) const;

  /// The settings of a run, without those that are at their defaults, and under a name of their own.
  Json clone(const fs::path& run) const;

  /// What `gesso init` would choose: by dotted keys, a "value" and its "reason".
  Json suggest(const Checked& checked) const;

 private:
  /// Each path among the settings at `key`, but for hub ids and words such as "auto".
  void change_paths(Json& value, const std::string& key, const fs::path& base,
                    const std::function<fs::path(const fs::path&)>& change) const;

  const Roots& roots_;
  Catalog& catalog_;
  mutable std::mutex using_catalog_, planning_;
  std::vector<std::string> flags_;
  Json schema_;
};

/// A PNG of the whole image, for the dataset's view.
std::string thumbnail(const fs::path& file);

}  // namespace gesso::web
