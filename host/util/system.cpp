#include "util/system.h"

#include <boost/algorithm/string/replace.hpp>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "util/text.h"

namespace gesso {

std::string variable(const char* name, const std::string& fallback) {
  const char* value = std::getenv(name);
  return value != nullptr && value[0] != '\0' ? value : fallback;
}

bool under_wsl() {
  utsname system{};
  uname(&system);
  return !variable("WSL_DISTRO_NAME").empty() || ascii_lowercase(system.release).find("microsoft") != std::string::npos;
}

// A line is "ID:CONTROLLERS:PATH". Version 2's has no controllers. In a container the path may not be mounted, but its
// root is.
std::optional<int64_t> cgroup_memory_limit(const std::filesystem::path& root) {
  std::vector<std::filesystem::path> files;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    const bool unified = controllers.empty();
    if (!unified && std::ranges::count(split(controllers, ","), "memory") == 0) continue;
    std::filesystem::path folder = root / (unified ? "sys/fs/cgroup" : "sys/fs/cgroup/memory");
    for (const std::filesystem::path& part : std::filesystem::path(path)) {
      folder /= part.relative_path();
      files.push_back(folder / (unified ? "memory.max" : "memory.limit_in_bytes"));
    }
  }
  std::optional<int64_t> least;
  for (const std::filesystem::path& file : files) {
    if (int64_t limit = 0; std::ifstream(file) >> limit) least = std::min(limit, least.value_or(limit));
  }
  return least;
}

std::filesystem::path folder_of_loaded(const std::string& library) {
  const std::string name = "/" + library;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find(name) != std::string::npos) return std::filesystem::path(line.substr(line.find('/'))).parent_path();
  }
  return {};
}

std::string without_secrets(std::string text) {
  constexpr size_t shortest_secret = 8;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view line = *entry;
    const std::string name = ascii_lowercase(std::string(line.substr(0, line.find('='))));
    const std::string_view value = line.substr(line.find('=') + 1);
    const auto named = [&](const char* word) { return name.find(word) != std::string::npos; };
    if (value.size() >= shortest_secret &&
        std::ranges::any_of(std::array{"token", "key", "secret", "passw", "webhook"}, named))
      boost::replace_all(text, value, "***");
  }
  for (size_t start = 0; (start = text.find("://", start)) != std::string::npos;) {
    start += 3;
    if (const size_t end = text.find_first_of("@/ \n", start); end != std::string::npos && text[end] == '@')
      text.replace(start, end - start, "***");
  }
  return text;
}

}  // namespace gesso
