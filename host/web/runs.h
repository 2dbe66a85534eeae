#pragma once

#include <sys/types.h>

#include <map>
#include <mutex>
#include <set>

#include "web/roots.h"

namespace gesso::web {

/// The config that a run goes on with.
fs::path config_of(const fs::path& folder);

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
  /// Queues it again, longer by the "steps" or "epochs" of `more`.
  void extend(const fs::path& folder, const Json& more);
  /// Into the bin and out of it. Both return the run's new place.
  fs::path remove(const fs::path& folder);
  fs::path restore(const std::string& path);

  /// A `RunJob`. A grid needs the GPU, so it waits for the running run, though not for the queued ones.
  void add_job(const fs::path& folder, const std::string& kind, const Json& request);
  void cancel_job(const fs::path& folder, const std::string& kind);
  /// From `gesso adapter info`.
  Json adapter_info(const fs::path& file) const;

  /// Notes how children have ended, and starts the longest queued grid or run if none is running. Call it now and then.
  void tend();

 private:
  std::set<fs::path> find() const;
  void enqueue(const fs::path& folder, const Json& length = Json::object());
  void wake_queue(const fs::path& folder);
  void reap();
  void start(const fs::path& folder);
  void start_grid(const fs::path& folder);

  const Roots& roots_;
  std::vector<std::string> flags_;
  mutable std::recursive_mutex mutex_;
  std::map<fs::path, pid_t> children_;
  std::vector<pid_t> jobs_;
  std::set<fs::path> added_;
  bool may_have_queue_ = true;
};

}  // namespace gesso::web
