#include "web/runs.h"

#include <fcntl.h>
#include <sys/wait.h>

#include <csignal>

#include "checkpoint/run_status.h"
#include "files/atomic_write.h"
#include "files/child.h"
#include "report/run_reader.h"
#include "util/outcome.h"
#include "web/bin.h"
#include "web/jobs.h"
#include "web/run_view.h"
#include "web/server.h"

namespace gesso::web {
namespace {

constexpr int deepest_run = 4;
constexpr size_t most_folders = 20'000;
constexpr int64_t most_added = 1'000'000'000;

std::string state_of(const fs::path& folder) { return run_status(folder)["state"]; }

void require_idle(const fs::path& folder, const char* what) {
  if (const std::string state = state_of(folder); state == "running" || state == "queued")
    throw Refusal(409, concat("The run is ", state, ", so it cannot ", what, ". Stop it first."));
}

}  // namespace

fs::path config_of(const fs::path& folder) {
  return folder / (fs::exists(folder / "config.toml") ? "config.toml" : "gesso.toml");
}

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
  if (is_in_bin(folder)) throw Refusal(404, path + " is in the bin. Put it back first.");
  return folder;
}

void Runs::add(const fs::path& folder, const std::string& toml) {
  const std::scoped_lock lock(mutex_);
  if (fs::exists(folder) && !fs::is_empty(folder))
    throw Refusal(409, folder.string() + " has just been taken. Start again.");
  write_file(folder / "gesso.toml", toml);
  enqueue(folder);
}

void Runs::enqueue(const fs::path& folder, const Json& length) {
  Json status{{"state", "queued"}, {"since", std::chrono::system_clock::now().time_since_epoch().count()}};
  if (!length.empty()) status["length"] = length;
  write_status(folder, status);
  wake_queue(folder);
}

void Runs::wake_queue(const fs::path& folder) {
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

void Runs::extend(const fs::path& folder, const Json& more) {
  const std::scoped_lock lock(mutex_);
  require_idle(folder, "be extended");
  if (more.contains("steps") == more.contains("epochs")) fail("Give either steps or epochs, to say how many more.");
  const Json run = run_summary(folder);
  if (!run["updates"].is_number() || !run["updates_per_epoch"].is_number())
    throw Refusal(409, "The run has not begun, so it cannot be extended. Resume it, or clone it.");
  const bool by_epochs = more.contains("epochs");
  const int64_t count = count_in(more, by_epochs ? "epochs" : "steps", most_added);
  const Json epochs = read_or_empty(config_of(folder)).value(Json::json_pointer("/train/epochs"), Json());
  if (by_epochs && epochs.is_number()) return enqueue(folder, {{"epochs", epochs.get<int64_t>() + count}});
  const int64_t steps = std::max(run["updates"].get<int64_t>(), run["step"].get<int64_t>());
  enqueue(folder, {{"steps", steps + count * (by_epochs ? run["updates_per_epoch"].get<int64_t>() : 1)}});
}

fs::path Runs::remove(const fs::path& folder) {
  const std::scoped_lock lock(mutex_);
  require_idle(folder, "be removed");
  for (const char* kind : job_kinds) {
    if (RunJob(roots_, folder, kind).is_pending())
      throw Refusal(409,
                    concat("The run's ", kind, " is not done. Wait for it or cancel it, and remove the run then."));
  }
  reap();
  return move_to_bin(roots_, folder);
}

fs::path Runs::restore(const std::string& path) {
  const std::scoped_lock lock(mutex_);
  return *added_.insert(put_back(roots_, roots_.confined(path))).first;
}

void Runs::add_job(const fs::path& folder, const std::string& kind, const Json& request) {
  const std::scoped_lock lock(mutex_);
  const RunJob job(roots_, folder, kind);
  if (job.is_pending()) throw Refusal(409, concat("The run's last ", kind, " is not done. Wait for it, or cancel it."));
  if (kind == "export") require_idle(folder, "export a checkpoint");
  if (kind != "grid") return jobs_.push_back(job.start(request, flags_));
  job.enqueue(request);
  wake_queue(folder);
}

void Runs::cancel_job(const fs::path& folder, const std::string& kind) {
  const std::scoped_lock lock(mutex_);
  RunJob(roots_, folder, kind).cancel();
}

Json Runs::adapter_info(const fs::path& file) const {
  std::vector<std::string> words = flags_;
  words.insert(words.end(), {"adapter", "info", file, "--json"});
  const auto [status, printed, logged] = run_gesso(words);
  if (status == 0) return Json::parse(printed);
  const std::string error = last_error(logged);
  throw Refusal(422, error.empty() ? concat("Reading it ended with status ", status, ".") : error);
}

void Runs::start(const fs::path& folder) {
  std::vector<std::string> words = flags_;
  words.insert(words.end(), {"train", config_of(folder), "--set", "output.dir=" + to_text(folder.string())});
  const Json length = read_status(folder).value("length", Json());
  for (const char* unit : {"steps", "epochs"}) {
    if (length.contains(unit)) words.insert(words.end(), {"--set", concat("train.", unit, "=", to_text(length[unit]))});
  }
  for (const char* stale : {"stop", "save", "sample"}) take_request(folder, stale);
  const Descriptor console(folder / "console.log", O_RDWR | O_CREAT | O_TRUNC | O_NOFOLLOW);
  mark_alive(console);
  write_status(folder, {{"state", "running"}});
  children_[folder] = start_gesso(words, console, console);
}

void Runs::start_grid(const fs::path& folder) {
  const RunJob grid(roots_, folder, "grid");
  try {
    jobs_.push_back(grid.start(grid.status()["request"], flags_));
  } catch (const std::exception& error) {
    grid.give_up(error.what());
  }
}

void Runs::reap() {
  std::erase_if(jobs_, [](pid_t child) { return waitpid(child, nullptr, WNOHANG) != 0; });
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
}

void Runs::tend() {
  const std::scoped_lock lock(mutex_);
  reap();
  if (!may_have_queue_ || !children_.empty()) return;
  std::map<int64_t, fs::path> runs;
  std::map<int64_t, fs::path> grids;
  for (const fs::path& folder : find()) {
    const Json run = run_status(folder);
    Json grid = RunJob(roots_, folder, "grid").status();
    if (run["state"] == "running" || grid["state"] == "running") return;
    if (run["state"] == "queued") runs.emplace(run.value("since", int64_t{0}), folder);
    if (grid["state"] == "queued") grids.emplace(grid.value("since", int64_t{0}), folder);
  }
  may_have_queue_ = !runs.empty() || !grids.empty();
  if (!grids.empty()) return start_grid(grids.begin()->second);
  // An export holds the folder's lock.
  if (!runs.empty() && !RunJob(roots_, runs.begin()->second, "export").is_running()) start(runs.begin()->second);
}

}  // namespace gesso::web
