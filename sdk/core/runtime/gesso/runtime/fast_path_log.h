#pragma once

#include <gesso/fast_path.h>

#include <map>
#include <set>
#include <string>

namespace gesso::fast_path {

/// By path: the work that it has done, or why it has not.
struct Log {
  std::map<std::string, std::set<std::string>> taken;
  std::map<std::string, std::string> unsuited, failed;
};

GESSO_API Log so_far();

/// For a fallback that is worth no warning. With GESSO_NO_FALLBACK set it prints `what`, and ends the program.
GESSO_API void forbid_fallback(std::string_view what);

/// While one lives nothing is noted as taken or unsuited, since trials and traces are no part of a run.
class GESSO_API Unnoted {
 public:
  Unnoted();
  ~Unnoted();
  Unnoted(const Unnoted&) = delete;
  Unnoted& operator=(const Unnoted&) = delete;

  static bool active();
};

}  // namespace gesso::fast_path
