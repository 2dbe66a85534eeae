#include "checkpoint/run_folder.h"

#include <fcntl.h>
#include <gesso/error.h>
#include <gesso/log.h>
#include <sys/file.h>

#include <algorithm>
#include <fstream>
#include <iomanip>
#include <set>

#include "files/atomic_write.h"
#include "files/mapped_file.h"

namespace gesso {
namespace {

constexpr const char* ledger_name = "ledger.jsonl";
constexpr const char* metrics_name = "metrics.jsonl";

/// Refuses a folder where someone else's files have the names that a run writes to.
fs::path claim(const fs::path& folder) {
  make_folder(folder);
  if (RunFolder::exists(folder)) return folder;
  for (const char* name : {"config.toml", "plan.json", metrics_name, "train.log"}) {
    if (fs::exists(folder / name)) {
      fail("output.dir (", folder.string(), ") has a ", name, " but no ", ledger_name,
           ", so it is not a run of Gesso's. Choose another output.dir, or pass --new.");
    }
  }
  return folder;
}

void append(const fs::path& file, const Json& line) {
  Descriptor(file, O_WRONLY | O_CREAT | O_APPEND).write(to_text(line) + "\n");
}

/// A ledger may come with a folder from someone else, so it is not trusted to stay inside.
bool stays_inside(const fs::path& name) {
  return !name.empty() && name.is_relative() && std::ranges::count(name, "..") == 0;
}

}  // namespace

std::string padded(int64_t step) { return concat(std::setfill('0'), std::setw(6), step); }

RunFolder::RunFolder(fs::path folder) : folder_(std::move(folder)), lock_(claim(folder_) / ".lock", O_RDWR | O_CREAT) {
  if (flock(lock_.number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail("Another run is using ", folder_.string(), ". Stop it, choose another output.dir, or pass --new.");
  }
  read_ledger();
  write_ledger();
  for (const char* subfolder : {".", "checkpoints", "exports", "samples"}) {
    std::error_code absent;
    for (const fs::path& entry : std::set<fs::path>(fs::directory_iterator(folder_ / subfolder, absent), {})) {
      if (is_partial(entry)) fs::remove_all(entry);
    }
  }
}

bool RunFolder::exists(const fs::path& folder) { return fs::exists(folder / ledger_name); }

Json RunFolder::to_json(const Item& item) {
  return {{"step", item.step}, {"path", item.name.string()}, {"files", item.files}};
}

void RunFolder::read_ledger() {
  std::ifstream ledger(folder_ / ledger_name);
  for (std::string line; std::getline(ledger, line);) {
    try {
      const Json entry = Json::parse(line);
      Item item{.step = entry.at("step"), .name = entry.at("path").get<std::string>(), .files = entry.at("files")};
      if (stays_inside(item.name) && std::ranges::all_of(item.files, stays_inside) && fs::exists(folder_ / item.name)) {
        items_.push_back(std::move(item));
      }
    } catch (const Json::exception&) {
      continue;  // a line that a crash cut short: its file stays, as if it were the user's
    }
  }
}

void RunFolder::write_ledger() const {
  std::string text;
  for (const Item& item : items_) text += to_text(to_json(item)) + "\n";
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
    fs::rename(folder_ / name, target);
  }
  std::erase_if(items_, [&](const Item& item) { return item.name == name; });
}

fs::path RunFolder::add(int64_t step, const fs::path& name, const std::function<void(const fs::path&)>& write) {
  supersede(name);
  // What is saved must never be ahead of the metrics, even after a power cut.
  if (fs::exists(folder_ / metrics_name)) Descriptor(folder_ / metrics_name, O_RDONLY).sync();
  fs::path target = folder_ / name;
  write(target);
  Item item{.step = step, .name = name};
  if (fs::is_directory(target)) {
    for (const fs::path& inside : fs::recursive_directory_iterator(target))
      item.files.push_back(inside.lexically_relative(target));
  }
  append(folder_ / ledger_name, to_json(items_.emplace_back(std::move(item))));
  return target;
}

void RunFolder::describe(const std::string& name, const std::string& contents) {
  if (fs::exists(folder_ / name) && MappedFile(folder_ / name).bytes() != contents) {
    write_file(superseded() / name, MappedFile(folder_ / name).bytes());
  }
  write_file(folder_ / name, contents);
}

void RunFolder::rewind(int64_t step) {
  // Checkpoints go first, recorded or not, so that an interrupted rewind never leaves one without its metrics.
  std::error_code absent;
  for (const fs::path& entry : std::set<fs::path>(fs::directory_iterator(folder_ / "checkpoints", absent), {})) {
    if (checkpoint_step(entry).value_or(0) > step) supersede("checkpoints" / entry.filename());
  }
  for (const Item& item : std::vector(items_)) {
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
    const Json entry = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    (entry.contains("step") && entry["step"] <= step ? kept : later) += line + "\n";
  }
  if (later.empty()) return;
  write_file(superseded() / metrics_name, later);
  write_file(folder_ / metrics_name, kept);
}

void RunFolder::prune(const std::string& subfolder, int64_t keep) {
  const auto inside = [&](const Item& item) { return *item.name.begin() == subfolder; };
  std::set<int64_t, std::greater<>> steps;
  for (const Item& item : items_) {
    if (inside(item) && fs::exists(folder_ / item.name)) steps.insert(item.step);
  }
  if (std::ssize(steps) <= keep) return;
  const int64_t oldest_kept = *std::next(steps.begin(), keep - 1);
  const auto expired = [&](const Item& item) { return inside(item) && item.step < oldest_kept; };
  for (const Item& item : items_) {
    if (!expired(item)) continue;
    // Inner paths sort after their folders. A folder that holds a file of the user's is not empty, and stays.
    std::error_code stays;
    for (const std::string& file : std::set<std::string, std::greater<>>(item.files.begin(), item.files.end())) {
      fs::remove(folder_ / item.name / file, stays);
    }
    fs::remove(folder_ / item.name, stays);
  }
  std::erase_if(items_, expired);
  write_ledger();
}

void RunFolder::add_metrics(const Json& line) const { append(folder_ / metrics_name, line); }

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
