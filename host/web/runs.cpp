#include "web/runs.h"

#include <fcntl.h>
#include <sys/wait.h>

#include <csignal>

#include "checkpoint/run_status.h"
#include "files/atomic_write.h"
#include "files/child.h"
#include "util/outcome.h"
#include "web/run_view.h"
#include "web/server.h"

namespace gesso::web {
namespace {

constexpr int deepest_run = 4;
constexpr size_t most_folders = 20'000;

std::string state_of(const fs::path& folder) { return run_status(folder)["state"]; }

}  // namespace

std::set<fs::path> Runs::find() const {
  std::set<fs::path> found;
  std::vector<std::pair<fs::path, int>> folders;
  for (const fs::path& root : roots_.all()) folders.emplace_back(root, 0);
  for (size_t next = 0; next < std::min(folders.size(), most_folders); ++next) {
    const auto [folder, depth] = folders[next];
    if (is_run(folder)) found.insert(folder);
    std::error_code unreadable;
    if (depth == deepest_run || found.contains(folder)) continue;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder, unreadable)) {
      if (!entry.is_symlink(unreadable) && entry.is_directory(unreadable) &&
          !entry.path().filename().string().starts_with('.'))
        folders.emplace_back(entry, depth + 1);
    }
  }
  const std::scoped_lock lock(mutex_);
  std::ranges::copy_if(added_, std::inserter(found, found.end()), is_run);
  return found;
}

Json Runs::list() const {
  std::vector<Json> runs;
  for (const fs::path& folder : find()) runs.push_back(run_summary(folder));
  std::ranges::stable_sort(runs, std::greater(), [](const Json& run) { return run["changed"].get<int64_t>(); });
  return runs;
}

fs::path Runs::folder_of(const std::string& path) const {
  fs::path folder = roots_.confined(path);
  if (!is_run(folder)) throw Refusal(404, path + " is not a run's folder.");
  return folder;
}

void Runs::add(const fs::path& folder, const std::string& toml) {
  const std::scoped_lock lock(mutex_);
  if (fs::exists(folder) && !fs::is_empty(folder))
    throw Refusal(409, folder.string() + " has just been taken. Start again.");
  write_file(folder / "gesso.toml", toml);
  enqueue(folder);
}

void Runs::enqueue(const fs::path& folder) {
  write_status(folder, {{"state", "queued"}, {"since", std::chrono::system_clock::now().time_since_epoch().count()}});
  added_.insert(folder);
  may_have_queue_ = true;
  tend();
}

void Runs::ask(const fs::path& folder, const std::string& what) {
  const std::scoped_lock lock(mutex_);
  const std::string state = state_of(folder);
  if (what == "resume" && state != "running" && state != "queued") return enqueue(folder);
  if (what == "stop" && state == "queued") return write_status(folder, {{"state", "stopped"}});
  if (what == "resume" || state != "running")
    throw Refusal(409, concat("The run is ", state, ", so it cannot ", what, "."));
  // A child reads no requests until it has planned.
  what == "stop" && children_.contains(folder) ? void(kill(children_[folder], SIGTERM)) : leave_request(folder, what);
}

void Runs::start(const fs::path& folder) {
  for (const char* stale : {"stop", "save", "sample"}) take_request(folder, stale);
  const Descriptor console(folder / "console.log", O_RDWR | O_CREAT | O_TRUNC | O_NOFOLLOW);
  mark_alive(console);
  write_status(folder, {{"state", "running"}});
  std::vector<std::string> words = flags_;
  words.insert(words.end(), {"train", folder / (fs::exists(folder / "config.toml") ? "config.toml" : "gesso.toml"),
                             "--set", "output.dir=" + to_text(folder.string())});
  children_[folder] = start_gesso(words, console, console);
}

void Runs::tend() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [folder, child] : std::map(children_)) {
    int status = 0;
    if (waitpid(child, &status, WNOHANG) == 0) continue;
    children_.erase(folder);
    const std::string written = read_status(folder).value("state", "");
    if (status == 0 || (written != "running" && written != "finished")) continue;
    write_status(folder, exit_status(status) == first_signal + SIGTERM
                             ? Json{{"state", "stopped"}}
                             : Json{{"state", "failed"}, {"message", cause_of_failure(folder)}});
  }
  if (!may_have_queue_ || !children_.empty()) return;
  std::map<int64_t, fs::path> queue;
  for (const fs::path& folder : find()) {
    const Json status = run_status(folder);
    if (status["state"] == "running") return;
    if (status["state"] == "queued") queue.emplace(status.value("since", int64_t{0}), folder);
  }
  may_have_queue_ = !queue.empty();
  if (may_have_queue_) start(queue.begin()->second);
}

}  // namespace gesso::web
