#include "web/bin.h"

#include <fcntl.h>
#include <sys/file.h>

#include <ctime>

#include "checkpoint/run_folder.h"
#include "files/atomic_write.h"
#include "report/run_reader.h"
#include "util/text.h"
#include "web/server.h"

namespace gesso::web {
namespace {

constexpr const char* bin_name = ".gesso-bin";
constexpr const char* note_name = ".removed.json";

/// Hidden files are Gesso's lock and drafts, or a file manager's notes.
bool is_own(const fs::directory_entry& entry) {
  static const std::vector<std::string> names = split(
      "avoid.txt checkpoints config.toml console.log doctor.txt exports gesso.toml grids jobs ledger.jsonl "
      "metrics.jsonl plan.json resized sample-now samples save-now status.json stop-now superseded tensorboard "
      "train.log wandb.json",
      " ");
  const std::string name = entry.path().filename();
  return std::ranges::count(names, name) > 0 || is_partial(entry) || (name.starts_with('.') && !entry.is_directory());
}

/// The nearest, since roots may lie within each other.
fs::path root_of(const Roots& roots, const fs::path& run) {
  fs::path nearest;
  for (const fs::path& root : roots.all()) {
    if (is_within(root, run))
      throw Refusal(409, concat(run.string(), " is or holds the root ", root.string(), ", so it cannot be removed."));
    if (is_within(run, root) && (nearest.empty() || is_within(root, nearest))) nearest = root;
  }
  return nearest;
}

void require_only_own_files(const fs::path& run) {
  std::vector<std::string> others;
  for (const fs::directory_entry& entry : fs::directory_iterator(run)) {
    if (!is_own(entry)) others.push_back(entry.path().filename());
  }
  std::ranges::sort(others);
  if (!others.empty()) {
    throw Refusal(409, concat(run.string(), " also holds ", join_some(others, 3),
                              ", which is no part of a run. Move that elsewhere, and remove the run then."));
  }
}

}  // namespace

bool is_in_bin(const fs::path& path) { return std::ranges::count(fs::weakly_canonical(path), fs::path(bin_name)) > 0; }

fs::path move_to_bin(const Roots& roots, const fs::path& run) {
  const fs::path real = fs::canonical(run);
  const fs::path root = root_of(roots, real);
  require_only_own_files(real);
  // A command from a terminal holds this before its status says so.
  const Descriptor lock(real / ".lock", O_RDWR | O_CREAT | O_NOFOLLOW);
  if (flock(lock.number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    throw Refusal(409, run.string() + " is in use. Remove it once that command has ended.");
  fs::path target = roots.confined(unused_folder(root / bin_name / real.filename()));
  make_folder(target.parent_path());
  write_file(real / note_name, to_text({{"from", fs::relative(real, root).string()}, {"removed", std::time(nullptr)}}));
  rename_path(real, target);
  return target;
}

Json list_bin(const Roots& roots) {
  std::vector<Json> all;
  for (const fs::path& root : roots.all()) {
    std::error_code absent;
    for (const fs::path& run : fs::directory_iterator(root / bin_name, absent)) {
      Json note = roots.hold(run / note_name) ? read_or_empty(run / note_name) : Json::object();
      if (!note["from"].is_string() || !note["removed"].is_number_integer()) continue;
      const fs::path from = resolve(root, note["from"].get<std::string>());
      all.push_back({{"path", run.string()},
                     {"name", from.filename().string()},
                     {"from", from.string()},
                     {"removed", note["removed"]}});
    }
  }
  std::ranges::stable_sort(all, std::greater(), [](const Json& run) { return run["removed"].get<int64_t>(); });
  return all;
}

fs::path put_back(const Roots& roots, const fs::path& removed) {
  for (const Json& run : list_bin(roots)) {
    if (run["path"] != removed.string()) continue;
    fs::path target = roots.confined(unused_folder(roots.confined(run["from"])));
    make_folder(target.parent_path());
    rename_path(removed, target);
    fs::remove(target / note_name);
    return target;
  }
  throw Refusal(404, removed.string() + " is not in a bin.");
}

}  // namespace gesso::web
