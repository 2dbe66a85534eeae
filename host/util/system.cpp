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
