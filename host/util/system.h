#pragma once

#include <filesystem>
#include <optional>
#include <string>

/// The environment that the program runs in.
namespace gesso {

/// `fallback` if it is unset or empty.
std::string variable(const char* name, const std::string& fallback = "");

bool under_wsl();

/// The least memory limit of this process's cgroup and of those above it. `root` holds /proc and /sys.
std::optional<int64_t> cgroup_memory_limit(const std::filesystem::path& root = "/");

/// The folder of a library that this process has loaded, such as "libcudart.so". Empty if it has not.
std::filesystem::path folder_of_loaded(const std::string& library);

/// Without the values of variables that are named like secrets, and without the passwords in addresses.
std::string without_secrets(std::string text);

}  // namespace gesso
