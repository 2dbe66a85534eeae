#pragma once

#include <filesystem>

namespace gesso {

namespace fs = std::filesystem;

/// `path` from `base`, with a leading ~ expanded, and without "." or a final slash.
fs::path resolve(const fs::path& base, const fs::path& path);

/// Whether `inner` is `outer` or lies below it, once links are followed. Neither needs to exist.
bool is_within(const fs::path& inner, const fs::path& outer);

/// The install's lib/gesso, found from the running program.
fs::path library_folder();

fs::path user_cache_folder();
fs::path user_data_folder();

}  // namespace gesso
