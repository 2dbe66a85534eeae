#include <gesso/error.h>
#include <gesso/runtime/fast_path_log.h>
#include <gesso/runtime/log_sinks.h>

#include <atomic>
#include <mutex>

namespace gesso::fast_path {
namespace {

std::mutex mutex;
Log noted;
std::atomic<int> unnoted = 0;

}  // namespace

void taken(std::string_view path, std::string_view work) {
  const std::scoped_lock lock(mutex);
  if (unnoted == 0) noted.taken[std::string(path)].emplace(work);
}

void unsuited(std::string_view path, std::string_view reason) {
  const std::scoped_lock lock(mutex);
  if (unnoted == 0) noted.unsuited.emplace(path, reason);
}

void failed(std::string_view path, std::string_view warning) {
  forbid_fallback(warning);
  const std::scoped_lock lock(mutex);
  if (noted.failed.emplace(path, warning).second) log::warn(warning);
}

Log so_far() {
  const std::scoped_lock lock(mutex);
  return noted;
}

// An exception would be caught by the next fallback.
void forbid_fallback(std::string_view what) {
  if (std::getenv("GESSO_NO_FALLBACK") == nullptr) return;
  log::error(concat("GESSO_NO_FALLBACK is set, and this is a fallback: ", what));
  std::_Exit(1);
}

Unnoted::Unnoted() { ++unnoted; }
Unnoted::~Unnoted() { --unnoted; }
bool Unnoted::active() { return unnoted > 0; }

}  // namespace gesso::fast_path
