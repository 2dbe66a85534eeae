#include "checkpoint/run_folder.h"

#include <fcntl.h>
#include <gesso/error.h>
#include <gesso/log.h>
#include <sys/file.h>

#include <algorithm>
#include <fstream>
#include <iomanip>
#include <set>
#include <utility>

#include "checkpoint/run_status.h"
#include "files/atomic_write.h"
#include "files/disk_space.h"
#include "files/mapped_file.h"

namespace gesso {
namespace {

constexpr const char* ledger_name = "ledger.jsonl";
constexpr const char* lock_name = ".lock";
constexpr const char* metrics_name = "metrics.jsonl";

/// Refuses a folder where someone else's files have the names that a run writes to.
fs::path claim(fs::path folder) {
  make_folder(folder);
  if (RunFolder::exists(folder)) return folder;
  for (const char* name : {"config.toml", "plan.json", metrics_name, "train.log", "doctor.txt", "status.json"}) {
    // A run that waits in the page's queue has a status already.
    if (fs::exists(folder / name) && (name != std::string_view("status.json") || read_status(folder).empty())) {
      fail("output.dir (", folder.string(), ") has a ", name, " but no ", ledger_name,
           ", so it is not a run of Gesso's. Choose another output.dir, or pass --new.");
    }
  }
  return folder;
}

std::vector<std::string> files_in(const fs::path& folder) {
  std::vector<std::string> files;
  std::error_code plain_file;
  for (const fs::path& inside : fs::recursive_directory_iterator(folder, plain_file))
    files.push_back(inside.lexically_relative(folder));
  return files;
}

}  // namespace

std::string padded(int64_t step) { return concat(std::setfill('0'), std::setw(6), step); }

RunFolder::RunFolder(fs::path folder) : folder_(claim(std::move(folder))) { open(); }

void RunFolder::open() {
  if (flock(lock_.emplace(folder_ / lock_name, O_RDWR | O_CREAT).number(), LOCK_EX | LOCK_NB) != 0 &&
      errno == EWOULDBLOCK) {
    fail("Another run is using ", folder_.string(), ". Stop it, choose another output.dir, or pass --new.");
  }
  read_ledger();
  write_ledger();
  std::error_code absent;
  std::set<fs::path> written_to(fs::directory_iterator(folder_ / "superseded", absent), {});
  written_to.insert({folder_, folder_ / "checkpoints", folder_ / "exports", folder_ / "samples"});
  for (const fs::path& subfolder : written_to) {
    for (const fs::path& entry : std::set<fs::path>(fs::directory_iterator(subfolder, absent), {})) {
      if (is_partial(entry)) fs::remove_all(entry);
    }
  }
}

bool RunFolder::exists(const fs::path& folder) { return fs::exists(folder / ledger_name); }

// The lock's file shows where the folder is. Another run may have taken its old name.
std::optional<std::string> RunFolder::find_again() {
  const fs::path held = concat("/proc/self/fd/", lock_->number());
  std::error_code gone;
  const auto holds_lock = [&](const fs::path& folder) { return fs::equivalent(held, folder / lock_name, gone); };
  if (holds_lock(folder_)) return std::nullopt;
  const fs::path former = folder_;
  const fs::path renamed = fs::read_symlink(held, gone).parent_path();
  superseded_.clear();
  if (holds_lock(renamed)) {
    folder_ = renamed;
    return displaced_ =
               concat("The run folder ", former.string(), " has become ", folder_.string(),
                      ", so the run stops there. ", "To continue: gesso train ", (folder_ / "config.toml").string());
  }
  if (fs::exists(former / lock_name)) folder_ = unused_folder(former);
  make_folder(folder_);
  items_.clear();
  open();
  return displaced_ = concat("The run folder ", former.string(),
                             " was deleted, so the run stops, and saves what it has in ", folder_.string(), ".");
}

void RunFolder::require_in_place() {
  if (const auto what_happened = find_again()) fail(*what_happened);
}

void RunFolder::read_ledger() {
  if (!exists(folder_)) return;
  for (LedgerItem& item : parse_ledger(MappedFile(folder_ / ledger_name).bytes())) {
    if (!item.files) item.files = files_in(folder_ / item.name);
    if (fs::exists(folder_ / item.name)) items_.push_back(std::move(item));
  }
}

void RunFolder::write_ledger() const {
  std::string text;
  for (const LedgerItem& item : items_) text += ledger_line(item);
  write_file(folder_ / ledger_name, text);
}

fs::path RunFolder::superseded() {
  if (superseded_.empty()) {
    int64_t number = 1;
    while (fs::exists(folder_ / "superseded" / std::to_string(number))) ++number;
    superseded_ = folder_ / "superseded" / std::to_string(number);
    make_folder(superseded_);
    log::info("What this run replaces is kept in " + superseded_.string());
  }
  return superseded_;
}

void RunFolder::supersede(const fs::path& name) {
  if (fs::exists(fs::symlink_status(folder_ / name))) {
    const fs::path target = superseded() / name;
    make_folder(target.parent_path());
    rename_path(folder_ / name, target);
  }
  std::erase_if(items_, [&](const LedgerItem& item) { return item.name == name; });
}

fs::path RunFolder::add(int64_t step, const fs::path& name, const std::function<void(const fs::path&)>& write) {
  require_in_place();
  supersede(name);
  for (const auto& [description, contents] : descriptions_) {
    if (!fs::exists(folder_ / description)) write_file(folder_ / description, contents);
  }
  // What is saved must never be ahead of the metrics, even after a power cut.
  if (!metrics_failed_ && fs::exists(folder_ / metrics_name)) Descriptor(folder_ / metrics_name, O_RDONLY).sync();
  fs::path target = folder_ / name;
  append_to_file(folder_ / ledger_name, ledger_line({.step = step, .name = name}));
  write(target);
  items_.push_back({.step = step, .name = name, .files = files_in(target)});
  if (fs::is_directory(target)) append_to_file(folder_ / ledger_name, ledger_line(items_.back()));
  return target;
}

void RunFolder::describe(const std::string& name, const std::string& contents, Former former) {
  if (former == Former::kept && fs::exists(folder_ / name) && MappedFile(folder_ / name).bytes() != contents) {
    write_file(superseded() / name, MappedFile(folder_ / name).bytes());
  }
  write_file(folder_ / name, contents);
  descriptions_[name] = contents;
}

void RunFolder::rewind(int64_t step) {
  // Checkpoints go first, recorded or not, so that an interrupted rewind never leaves one without its metrics.
  std::error_code absent;
  for (const fs::path& entry : std::set<fs::path>(fs::directory_iterator(folder_ / "checkpoints", absent), {})) {
    if (checkpoint_step(entry) > step) supersede("checkpoints" / entry.filename());
  }
  for (const LedgerItem& item : std::vector(items_)) {
    if (item.step > step) supersede(item.name);
  }
  write_ledger();
  rewind_metrics(step);
}

void RunFolder::rewind_metrics(int64_t step) {
  std::ifstream metrics(folder_ / metrics_name);
  std::string kept;
  std::string later;
  for (std::string line; std::getline(metrics, line);) {
    const Json entry = parse_json_or_null(line);
    (entry.contains("step") && entry["step"] <= step ? kept : later) += line + "\n";
  }
  if (later.empty()) return;
  write_file(superseded() / metrics_name, later);
  write_file(folder_ / metrics_name, kept);
}

void RunFolder::prune(const std::string& subfolder, int64_t keep) {
  const auto inside = [&](const LedgerItem& item) { return *item.name.begin() == subfolder; };
  std::set<int64_t, std::greater<>> steps;
  for (const LedgerItem& item : items_) {
    if (inside(item) && fs::exists(folder_ / item.name)) steps.insert(item.step);
  }
  if (std::ssize(steps) <= keep) return;
  const int64_t oldest_kept = *std::next(steps.begin(), keep - 1);
  const auto expired = [&](const LedgerItem& item) { return inside(item) && item.step < oldest_kept; };
  for (const LedgerItem& item : items_) {
    if (!expired(item)) continue;
    // Inner paths sort after their folders. A folder that holds a file of the user's is not empty, and stays.
    std::error_code stays;
    for (const std::string& file : std::set<std::string, std::greater<>>(item.files->begin(), item.files->end())) {
      fs::remove(folder_ / item.name / file, stays);
    }
    fs::remove(folder_ / item.name, stays);
  }
  std::erase_if(items_, expired);
  write_ledger();
}

void RunFolder::add_metrics(const Json& line) {
  find_again();
  try {
    append_to_file(folder_ / metrics_name, to_text(line) + "\n");
  } catch (const DiskFull&) {
    metrics_failed_ = true;
    throw;
  } catch (const Error& error) {
    if (!std::exchange(metrics_failed_, true))
      log::warn(concat(error.what(), " Training goes on without those lines."));
  }
  if (!displaced_.empty()) fail(displaced_);
}

std::optional<int64_t> checkpoint_step(const fs::path& folder) {
  const std::string name = folder.filename();
  const int64_t step = name.starts_with("step-") ? std::strtoll(name.c_str() + 5, nullptr, 10) : 0;
  return step > 0 && name == checkpoint_name(step).filename() ? std::optional(step) : std::nullopt;
}

fs::path checkpoint_name(int64_t step) { return "checkpoints/step-" + padded(step); }

fs::path unused_folder(const fs::path& folder) {
  fs::path candidate = folder;
  for (int64_t number = 2; fs::exists(candidate) && !fs::is_empty(candidate); ++number) {
    candidate = concat(folder.string(), "-", number);
  }
  return candidate;
}

}  // namespace gesso
