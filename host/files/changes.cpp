#include "files/changes.h"

#include <gesso/error.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace gesso {
namespace {

std::pair<int64_t, int64_t> moment(const timespec& time) { return {time.tv_sec, time.tv_nsec}; }

/// A few evenly spread bytes. They are not mapped, since a mapping's end asks for them.
std::string sample_of(const fs::path& file, int64_t size) {
  constexpr int64_t places = 64;
  constexpr int64_t length = 64;
  std::string sample(places * length, 0);
  std::ifstream stream(file, std::ios::binary);
  for (int64_t i = 0; i < places; ++i) stream.seekg(size / places * i).read(&sample[i * length], length);
  return sample;
}

/// A file as it was when it was first opened.
class Known {
 public:
  explicit Known(fs::path file) : file_(std::move(file)) {
    stat(file_.c_str(), &status_);
    sample_ = sample_of(file_, status_.st_size);
  }

  /// Another file under its name leaves a mapping as it is.
  enum class State : uint8_t { same, replaced, written };

  State state() {
    struct stat now = {};
    if (stat(file_.c_str(), &now) != 0 || now.st_ino != status_.st_ino) return State::replaced;
    if (now.st_size != status_.st_size || moment(now.st_mtim) != moment(status_.st_mtim)) return State::written;
    // The change time also moves with a new owner, link or attribute, which sync tools set.
    const int64_t changed = now.st_ctim.tv_sec * 1'000'000'000 + now.st_ctim.tv_nsec;
    if (changed == last_change_) return State::same;
    if (sample_of(file_, now.st_size) != sample_) return State::written;
    last_change_ = changed;
    return State::same;
  }

 private:
  fs::path file_;
  struct stat status_ = {};
  std::string sample_;
  std::atomic<int64_t> last_change_ = 0;
};

struct Mapping {
  size_t size = 0;
  fs::path file;
  std::shared_ptr<Known> known;  ///< if it is watched
  bool failed = false;

  bool is_intact() const { return !failed && (!known || known->state() != Known::State::written); }
};

/// No mapping is read under this lock, so the handler of a fault may take it.
struct Registry {
  std::mutex mutex;
  std::map<const char*, Mapping, std::greater<>> mappings;
  std::map<fs::path, std::shared_ptr<Known>> watched;
  fs::path spoiled;  ///< of a mapping that has ended
};

std::atomic<Registry*> registry = nullptr;

void on_bus_error(int number, siginfo_t* info, void* /*context*/) {
  const std::scoped_lock lock(registry.load()->mutex);
  auto& mappings = registry.load()->mappings;
  const auto* address = static_cast<const char*>(info->si_addr);
  const auto entry = mappings.lower_bound(address);
  if (info->si_code > 0 && entry != mappings.end() && address < entry->first + entry->second.size &&
      mmap(const_cast<char*>(entry->first), entry->second.size, PROT_READ,
           MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) != MAP_FAILED) {
    entry->second.failed = true;
    return;
  }
  std::signal(number, SIG_DFL);
  std::raise(number);
}

[[noreturn]] void refuse(const fs::path& file) {
  fail(file.string(), " has changed or become unreadable while it was in use, and nothing was learned or written from ",
       "it since. Put it back as it was, and run the command again.");
}

}  // namespace

void notice_changed_files() {
  static Registry lasting;
  registry = &lasting;
  struct sigaction action = {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, nullptr);
}

void watch_file(const fs::path& file) {
  Registry* all = registry;
  if (all == nullptr) return;
  auto known = std::make_shared<Known>(file);
  const std::scoped_lock lock(all->mutex);
  all->watched[file] = std::move(known);
}

void watch_same_file(const fs::path& file) {
  Registry* all = registry;
  if (all == nullptr) return;
  std::unique_lock lock(all->mutex);
  const std::shared_ptr<Known> known = all->watched[file];
  lock.unlock();
  if (!known) return watch_file(file);
  if (known->state() != Known::State::same) refuse(file);
}

void require_intact_mappings() {
  Registry* all = registry;
  if (all == nullptr) return;
  std::vector<Mapping> doubtful;
  {
    const std::scoped_lock lock(all->mutex);
    if (!all->spoiled.empty()) refuse(all->spoiled);
    for (const auto& [start, mapping] : all->mappings) {
      if (mapping.failed || mapping.known) doubtful.push_back(mapping);
    }
  }
  for (const Mapping& mapping : doubtful) {
    if (!mapping.is_intact()) refuse(mapping.file);
  }
}

void release_mappings() {
  Registry* all = registry;
  if (all == nullptr) return;
  const std::scoped_lock lock(all->mutex);
  for (const auto& [start, mapping] : all->mappings) madvise(const_cast<char*>(start), mapping.size, MADV_DONTNEED);
}

void note_mapping(std::string_view bytes, const fs::path& file) {
  Registry* all = registry;
  if (all == nullptr) return;
  const std::scoped_lock lock(all->mutex);
  const auto known = all->watched.find(file);
  const bool watched = known != all->watched.end();
  all->mappings[bytes.data()] = {.size = bytes.size(), .file = file, .known = watched ? known->second : nullptr};
}

void forget_mapping(const char* start) {
  Registry* all = registry;
  if (all == nullptr) return;
  std::unique_lock lock(all->mutex);
  const auto entry = all->mappings.extract(start);
  lock.unlock();
  if (entry.empty() || entry.mapped().is_intact()) return;
  lock.lock();
  all->spoiled = entry.mapped().file;
}

}  // namespace gesso
