#include "hub/blob.h"

#include <fcntl.h>
#include <gesso/error.h>
#include <gesso/log.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "files/atomic_write.h"
#include "files/digest.h"
#include "files/disk_space.h"
#include "files/mapped_file.h"
#include "hub/hash.h"
#include "util/signals.h"
#include "util/watchdog.h"

namespace gesso {

class BlobHash {
 public:
  explicit BlobHash(const Blob& blob) : expected_(blob.hash), hash_(/*by_git=*/expected_.size() == 40, blob.size) {}

  void add(std::string_view bytes) {
    hash_.add(bytes);
    note_progress();
  }

  bool matches() { return expected_.empty() || hash_.hex() == expected_; }

 private:
  std::string expected_;
  HubHash hash_;
};

namespace {

constexpr std::string_view partial_suffix = ".incomplete";
/// Longer than a transfer may stall.
constexpr std::chrono::minutes longest_silence{5};

fs::path with_folder(const fs::path& file) {
  make_folder(file.parent_path());
  return file;
}

/// Names the set of processes whose numbers this one shares.
std::string machine() {
  std::error_code absent;
  return digest(
      concat(std::ifstream("/proc/sys/kernel/random/boot_id").rdbuf(), fs::read_symlink("/proc/self/ns/pid", absent)));
}

/// A download is TAG.MACHINE-PROCESS.incomplete while it is written, and TAG.incomplete once it has been given up.
bool is_abandoned(const fs::path& partial) {
  const std::string writer = partial.stem().extension();
  const std::string here = concat(".", machine(), "-");
  if (writer.empty()) return true;
  if (writer.starts_with(here))
    return kill(static_cast<pid_t>(std::strtol(&writer[here.size()], nullptr, 10)), 0) != 0 && errno == ESRCH;
  std::error_code gone;
  return fs::last_write_time(partial, gone) < fs::file_time_type::clock::now() - longest_silence;
}

/// The longest first.
std::vector<fs::path> abandoned_downloads(const fs::path& blob) {
  std::multimap<uintmax_t, fs::path, std::greater<>> by_size;
  std::error_code gone;
  for (const fs::path& file : fs::directory_iterator(blob.parent_path(), gone)) {
    if (file.string().starts_with(blob.string() + ".") && file.extension() == partial_suffix && is_abandoned(file))
      by_size.emplace(fs::file_size(file, gone), file);
  }
  std::vector<fs::path> files;
  for (const auto& [size, file] : by_size) files.push_back(file);
  return files;
}

/// A download that was killed elsewhere counts as abandoned only later, perhaps when another has made its blob.
void remove_leftovers(const fs::path& folder) {
  std::error_code gone;
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(folder, gone), {})) {
    if (file.extension() == partial_suffix && fs::exists(folder / file.stem().stem(), gone) && is_abandoned(file))
      fs::remove(file, gone);
  }
}

}  // namespace

bool is_hub_hash(const std::string& tag) {
  return (tag.size() == 40 || tag.size() == 64) && tag.find_first_not_of("0123456789abcdef") == std::string::npos;
}

bool is_whole(const Blob& blob) {
  std::error_code absent;
  if (std::cmp_not_equal(fs::file_size(blob.file, absent), blob.size)) return false;
  BlobHash hash(blob);
  MappedFile(blob.file).for_each_part([&](std::string_view part) { hash.add(part); });
  return hash.matches();
}

BlobLock::BlobLock(const Blob& blob, const std::string& name)
    : file_(with_folder(blob.file.parent_path().parent_path().parent_path() / ".locks" /
                        blob.file.parent_path().parent_path().filename() / (blob.file.filename() += ".lock")),
            O_RDWR | O_CREAT) {
  constexpr int tries_in_silence = 20;
  for (int tries = 0; flock(file_.number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; ++tries) {
    if (tries == tries_in_silence) log::info("Waiting for another process, which is downloading " + name);
    stop_if_requested();
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
}

PartialBlob::PartialBlob(Blob blob, bool resumes)
    : blob_(std::move(blob)),
      output_(with_folder(concat(blob_.file.string(), ".", machine(), "-", getpid(), partial_suffix)),
              O_WRONLY | O_CREAT | O_TRUNC | O_APPEND),
      hash_(std::make_shared<BlobHash>(blob_)) {
  if (resumes) take_over();
}

PartialBlob::~PartialBlob() {
  std::error_code gone;
  if (size_ > 0) fs::rename(output_.path(), concat(blob_.file.string(), partial_suffix), gone);
  fs::remove(output_.path(), gone);
}

// Renaming decides who gets it. Its bytes are then copied, since a writer that only seemed dead still has it open.
// A full disk may be why it was left, so each part that has been read gives its room back.
void PartialBlob::take_over() {
  const fs::path claimed = fs::path(output_.path()).replace_extension() += concat("-taken", partial_suffix);
  std::error_code gone;
  for (const fs::path& file : abandoned_downloads(blob_.file)) {
    if (!fs::exists(claimed, gone)) fs::rename(file, claimed, gone);
    fs::remove(file, gone);
  }
  std::ifstream earlier(claimed, std::ios::binary);
  const std::unique_ptr<FILE, int (*)(FILE*)> writable(std::fopen(claimed.c_str(), "r+e"), std::fclose);
  fs::remove(claimed, gone);
  for (std::string part(1 << 20, '\0'); earlier.read(part.data(), std::ssize(part)).gcount() > 0;) {
    if (writable)
      fallocate(fileno(writable.get()), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, size_, earlier.gcount());
    add(std::string_view(part).substr(0, earlier.gcount()));
  }
}

void PartialBlob::add(std::string_view bytes) {
  output_.write(bytes);
  hash_->add(bytes);
  size_ += std::ssize(bytes);
}

void PartialBlob::clear() {
  if (ftruncate(output_.number(), 0) != 0) fail_on_file("write", output_.path(), errno);
  hash_ = std::make_shared<BlobHash>(blob_);
  size_ = 0;
}

bool PartialBlob::publish() {
  if (std::exchange(size_, 0) != blob_.size || !hash_->matches()) return false;
  output_.sync();
  if (!fs::exists(output_.path())) return is_whole(blob_);  // another run took it for abandoned
  // One that another machine has published may be open there, and over NFS replacing it would break that.
  if (!is_whole(blob_)) rename_path(output_.path(), blob_.file);
  remove_leftovers(blob_.file.parent_path());
  return true;
}

}  // namespace gesso
