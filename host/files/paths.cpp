#include "files/paths.h"

#include <algorithm>
#include <cstdlib>

namespace gesso {
namespace {

fs::path from_environment(const char* name, const fs::path& fallback) {
  const char* value = std::getenv(name);
  return value != nullptr && value[0] == '/' ? value : fallback;
}

fs::path home() { return from_environment("HOME", "/"); }

}  // namespace

fs::path resolve(const fs::path& base, const fs::path& path) {
  const bool from_home = !path.empty() && *path.begin() == "~";
  fs::path result;
  for (const fs::path& part : fs::absolute(from_home ? home() / path.lexically_relative("~") : base / path)) {
    if (part == "..") {
      result = (fs::is_symlink(result) ? fs::weakly_canonical(result) : result).parent_path();
    } else if (!part.empty() && part != ".") {
      result /= part;
    }
  }
  return result;
}

bool is_within(const fs::path& inner, const fs::path& outer) {
  const fs::path real_inner = fs::weakly_canonical(inner);
  const fs::path real_outer = fs::weakly_canonical(outer);
  return std::ranges::mismatch(real_outer, real_inner).in1 == real_outer.end();
}

fs::path library_folder() { return fs::read_symlink("/proc/self/exe").parent_path().parent_path() / "lib/gesso"; }

fs::path user_cache_folder() { return from_environment("XDG_CACHE_HOME", home() / ".cache") / "gesso"; }

fs::path user_data_folder() { return from_environment("XDG_DATA_HOME", home() / ".local/share") / "gesso"; }

}  // namespace gesso
