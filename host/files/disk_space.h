#pragma once

#include <gesso/error.h>

#include <chrono>
#include <functional>
#include <optional>

#include "files/paths.h"

namespace gesso {

struct DiskFull : Error {
  using Error::Error;
};

/// Throws `DiskFull` or a plain `Error`, for an errno. `action` is as in "write".
[[noreturn]] void fail_on_file(std::string_view action, const fs::path& path, int code);

/// On the disk that holds `path`, which need not exist yet. Nothing if the file system does not say.
std::optional<int64_t> free_bytes(fs::path path);

/// How long `retry_while_full` waits from now on. At first it does not.
void set_disk_patience(std::chrono::seconds patience);

/// Runs `write` again for as long as it throws `DiskFull` and patience lasts, which a stop signal cuts short. Once it
/// has given up, it never waits again. Any thread may call it.
void retry_while_full(const fs::path& file, const std::function<void()>& write);

}  // namespace gesso
