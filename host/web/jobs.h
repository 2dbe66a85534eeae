#pragma once

#include <sys/types.h>

#include <array>
#include <vector>

#include "web/roots.h"

namespace gesso::web {

constexpr std::array job_kinds{"grid", "export", "resize"};

/// A command on a run that may take minutes. It is a child process, and jobs/ in the run's folder holds all that is
/// known of the last one of each kind.
class RunJob {
 public:
  RunJob(const Roots& roots, fs::path run, std::string kind);

  /// Empty if there has been none. Otherwise a "state" as for runs, its "request" and the "file" that it writes. A
  /// running one has its "progress", a failed one a "message", and a finished one what it "printed".
  Json status() const;
  bool is_running() const;
  bool is_pending() const;

  /// Both refuse a bad request. A grid's has "strengths" and "prompts", an export's a "step" and a "dtype", and a
  /// resize's the "name" of an export and a "rank".
  void enqueue(const Json& request) const;
  pid_t start(const Json& request, std::vector<std::string> flags) const;

  void cancel() const;
  /// For one that could not be started from the queue.
  void give_up(const std::string& message) const;

 private:
  struct Command {
    std::vector<std::string> words;
    fs::path result;  ///< relative to the run
  };

  Command grid(const Json& request) const;
  Command resize(const Json& request) const;
  Command command(const Json& request) const;
  fs::path own(const char* extension) const;
  void record(const Json& value) const;

  const Roots& roots_;
  fs::path run_;
  std::string kind_;
};

/// `request[key]`, which must be a whole number from 1 to `most`.
int64_t count_in(const Json& request, const char* key, int64_t most);

}  // namespace gesso::web
