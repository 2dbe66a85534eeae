#pragma once

#include <sys/types.h>

#include <map>
#include <mutex>
#include <set>

#include "web/roots.h"

namespace gesso::web {

/// The runs under the roots, and their queue. Each is a child process, and its folder holds all that is known of it, so
/// another server takes over where this one ends.
class Runs {
 public:
  Runs(const Roots& roots, std::vector<std::string> flags) : roots_(roots), flags_(std::move(flags)) {}

  /// Their summaries, the newest first.
  Json list() const;
  /// A `Refusal` unless it is a run's folder within the roots.
  fs::path folder_of(const std::string& path) const;

  void add(const fs::path& folder, const std::string& toml);
  /// "resume", "stop", "save" or "sample". Stopping a queued run takes it off the queue.
  void ask(const fs::path& folder, const std::string& what);

  /// Notes how children have ended, and starts the longest queued run if none is running. Call it now and then.
  void tend();

 private:
  std::set<fs::path> find() const;
  void enqueue(const fs::path& folder);
  void start(const fs::path& folder);

  const Roots& roots_;
  std::vector<std::string> flags_;
  mutable std::recursive_mutex mutex_;
  std::map<fs::path, pid_t> children_;
  std::set<fs::path> added_;
  bool may_have_queue_ = true;
};

}  // namespace gesso::web
