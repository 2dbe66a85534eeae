// Preloaded into Gesso, this makes the disk misbehave for paths that contain MOCK_DISK_PATH.
//
//   MOCK_DISK_FULL=FILE   while that file exists, a write stores half of its bytes and the next fails with ENOSPC
//   MOCK_DISK_KILL=N      the process is killed before its Nth rename or removal, or halfway through its Nth append
//   MOCK_DISK_FREE=BYTES  what statvfs reports
//   MOCK_DISK_UNLOCKED=1  flock succeeds for everyone, as it may on a cluster's file system

#include <dlfcn.h>
#include <gesso/api.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>

namespace {

template <class Function>
Function* next(Function* /*own*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

const char* setting(const char* name, const std::string& path) {
  const char* part = std::getenv("MOCK_DISK_PATH");
  return part != nullptr && path.find(part) != std::string::npos ? std::getenv(name) : nullptr;
}

std::string path_of(int file) {
  std::error_code no_file;
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(file), no_file);
}

bool is_last_moment(const std::string& path) {
  static std::atomic<int64_t> count = 0;
  const char* last = setting("MOCK_DISK_KILL", path);
  return last != nullptr && ++count == std::stoll(last);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" GESSO_API ssize_t write(int file, const void* bytes, size_t count) {
  const auto real = next(write, "write");
  const std::string path = path_of(file);
  if (path.ends_with(".jsonl") && is_last_moment(path)) {
    real(file, bytes, count / 2);
    raise(SIGKILL);
  }
  const char* flag = setting("MOCK_DISK_FULL", path);
  if (flag == nullptr || access(flag, F_OK) != 0) return real(file, bytes, count);
  static std::atomic<int> writes = 0;
  if (writes++ % 2 == 0 && count > 1) return real(file, bytes, count / 2);
  errno = ENOSPC;
  return -1;
}

extern "C" GESSO_API int rename(const char* from, const char* to) noexcept {
  if (is_last_moment(to)) raise(SIGKILL);
  return next(rename, "rename")(from, to);
}

extern "C" GESSO_API int remove(const char* path) noexcept {
  if (access(path, F_OK) == 0 && is_last_moment(path)) raise(SIGKILL);
  return next(remove, "remove")(path);
}

extern "C" GESSO_API int flock(int file, int operation) noexcept {
  return setting("MOCK_DISK_UNLOCKED", path_of(file)) != nullptr ? 0 : next(flock, "flock")(file, operation);
}

extern "C" GESSO_API int statvfs(const char* path, struct statvfs* result) noexcept {
  const int status = next(statvfs, "statvfs")(path, result);
  if (const char* bytes = setting("MOCK_DISK_FREE", path); bytes != nullptr && status == 0)
    result->f_bavail = std::stoull(bytes) / result->f_frsize;
  return status;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
