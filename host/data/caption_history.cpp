#include "data/caption_history.h"

#include <fcntl.h>
#include <gesso/error.h>
#include <gesso/log.h>
#include <sys/file.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <ranges>
#include <set>

#include "data/caption_record.h"
#include "util/text.h"

namespace gesso {
namespace {

constexpr size_t most_records = 1000;
constexpr uintmax_t most_bytes = 1 << 30;
constexpr const char* pending = ".pending";
constexpr const char* done = ".done";
constexpr const char* undone = ".undone";

struct Record {
  int64_t id = 0;
  fs::path file;

  bool is(const char* state) const { return file.extension() == state; }
  void mark(const char* state) {
    const fs::path old = file;
    rename_path(old, file.replace_extension(state));
    Descriptor(file.parent_path(), O_RDONLY).sync();
  }
};

fs::path record_file(const fs::path& folder, int64_t id, const char* state) {
  return folder / history_folder / concat(id, state);
}

std::set<fs::path> real_folders(const std::vector<Dataset>& datasets) {
  std::set<fs::path> folders;
  for (const Dataset& dataset : datasets) folders.insert(fs::weakly_canonical(dataset.path));
  return folders;
}

/// The newest first.
std::vector<Record> records_in(const std::set<fs::path>& folders) {
  std::vector<Record> records;
  for (const fs::path& folder : folders) {
    std::error_code absent;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder / history_folder, absent)) {
      Record record{.file = entry};
      const std::string stem = record.file.stem();
      if (std::from_chars(stem.data(), stem.data() + stem.size(), record.id).ptr == stem.data() + stem.size() &&
          record.id > 0 && record.id < INT64_MAX && !entry.is_symlink() &&
          (record.is(pending) || record.is(done) || record.is(undone)))
        records.push_back(std::move(record));
    }
  }
  std::ranges::stable_sort(records, std::greater(), &Record::id);
  return records;
}

std::vector<Record> records_in_force(const std::vector<Dataset>& datasets) {
  std::vector<Record> records = records_in(real_folders(datasets));
  std::erase_if(records, [](const Record& record) { return record.is(undone); });
  return records;
}

int64_t new_id(const std::vector<Dataset>& datasets) {
  const std::vector<Record> records = records_in(real_folders(datasets));
  const auto now = std::chrono::floor<std::chrono::microseconds>(std::chrono::system_clock::now());
  return std::max(now.time_since_epoch().count(), records.empty() ? 1 : records[0].id + 1);
}

void forget_oldest(const fs::path& folder) {
  const std::vector<Record> records = records_in({folder});
  uintmax_t bytes = 0;
  for (size_t i = 0; i < records.size(); ++i) {
    bytes += fs::file_size(records[i].file);
    if (i >= most_records || (i > 0 && bytes > most_bytes)) fs::remove(records[i].file);
  }
}

void write_record(const fs::path& record, const std::string& what, const fs::path& folder,
                  const std::vector<FileChange>& changes) {
  std::string bytes = record_head(what);
  for (const FileChange& change : changes) bytes += record_entry(change, folder);
  writable_target(record.parent_path());
  write_file(record, bytes);
}

}  // namespace

std::optional<PastChange> last_caption_change(const std::vector<Dataset>& datasets) {
  const std::vector<Record> records = records_in_force(datasets);
  if (records.empty()) return std::nullopt;
  try {
    return PastChange{.id = records[0].id, .what = read_record_head(records[0].file)};
  } catch (const Error&) {
    return PastChange{.id = records[0].id};  // undoing it gives the reason
  }
}

// Where a folder cannot be locked, each file is still compared just before it is replaced.
CaptionHistory::CaptionHistory(const std::vector<Dataset>& datasets, FileCheck check)
    : datasets_(datasets), check_(std::move(check)) {
  for (const fs::path& folder : real_folders(datasets)) {
    if (!fs::is_directory(folder)) fail(folder.string(), " is not a folder. Name the folder of images.");
    flock(locks_.emplace_back(folder, O_RDONLY).number(), LOCK_EX);
  }
}

void CaptionHistory::recover() const {
  for (const Record& record : records_in_force(datasets_)) {
    if (!record.is(pending) || !fs::exists(record.file)) continue;
    const std::string what = read_record_head(record.file);
    take_back(record.id);
    log::warn(concat("An earlier command was cut short, so ", what, " has been undone."));
  }
}

void CaptionHistory::apply(const std::string& what, const std::map<fs::path, std::vector<FileChange>>& changes) const {
  std::vector<FileChange> all;
  for (const auto& [folder, own] : changes) all.insert(all.end(), own.begin(), own.end());
  for (const FileChange& change : all) {
    if (check_) check_(change.file);
    writable_target(change.file);
  }
  const int64_t id = new_id(datasets_);
  std::vector<Record> records;
  std::optional<StagedChanges> staged;
  try {
    for (const auto& [folder, own] : changes)
      write_record(records.emplace_back(Record{id, record_file(folder, id, pending)}).file, what, folder, own);
    staged.emplace(all);
  } catch (...) {
    std::error_code ignored;
    for (const Record& record : records) fs::remove(record.file, ignored);
    throw;
  }
  staged->publish();
  for (Record& record : records) record.mark(done);
  for (const auto& [folder, own] : changes) forget_oldest(folder);
}

// The record comes second, so that it never claims a file that someone else wrote.
int64_t CaptionHistory::add(const std::string& what, const fs::path& folder, const FileChange& change,
                            int64_t id) const {
  const std::vector<FileChange> changes{change};
  StagedChanges(changes).publish();
  if (const auto last = last_caption_change(datasets_); !last || last->id != id) id = new_id(datasets_);
  if (const fs::path record = record_file(folder, id, done); fs::exists(record)) {
    append_to_file(record, record_entry(change, folder));
  } else {
    write_record(record, what, folder, changes);
    forget_oldest(folder);
  }
  return id;
}

std::string CaptionHistory::undo() const {
  const auto last = last_caption_change(datasets_);
  if (!last) fail("There is no change to undo in ", datasets_.at(0).path.string(), ".");
  const auto [restored, gone] = take_back(last->id);
  return concat("Undid ", last->what, ", in ", counted(restored, "file"), ".",
                gone > 0 ? concat(" Passed over ", counted(gone, "file"), " that had been moved or deleted.") : "");
}

// A record may have come with a downloaded dataset, so it can name only what a scan could have read.
std::vector<FileChange> CaptionHistory::read(const fs::path& record) const {
  std::vector<FileChange> changes = read_record_entries(record);
  for (FileChange& change : changes) {
    const auto is_its_table = [&](const Dataset& dataset) { return dataset.caption_files.table == change.file; };
    const auto is_hidden = [](const fs::path& part) { return part.native().starts_with('.'); };
    if (change.file.is_absolute() ? std::ranges::none_of(datasets_, is_its_table)
                                  : std::ranges::any_of(change.file, is_hidden)) {
      fail(record.string(), " records a change to ", change.file.string(), ", which is outside the dataset. If that ",
           "is its captions.table, undo it with the config that says so. Otherwise delete the record.");
    }
    change.file = record.parent_path().parent_path() / change.file;
    if (check_) check_(change.file);
  }
  return changes;
}

std::pair<int64_t, int64_t> CaptionHistory::take_back(int64_t id) const {
  std::vector<Record> records = records_in_force(datasets_);
  std::erase_if(records, [&](const Record& record) { return record.id != id; });
  std::vector<FileChange> all;
  for (const Record& record : records) std::ranges::move(read(record.file), std::back_inserter(all));

  std::vector<FileChange> back;
  std::vector<std::string> changed;
  int64_t gone = 0;
  for (const auto& [file, before, after] : all) {
    const std::optional<std::string> now = contents_of(file);
    if (now == before) continue;
    if (now == after) {
      back.push_back({.file = file, .before = after, .after = before});
    } else {
      now ? changed.push_back(file) : void(++gone);
    }
  }
  if (!changed.empty()) {
    fail("Cannot undo ", read_record_head(records[0].file), ", since that would overwrite later changes to ",
         join_some(changed, 10), ". Move those files away, undo the rest, and move them back. Or delete ",
         records[0].file.string(), ", which has the old captions, to leave this change as it is.");
  }
  remove_drafts(all);
  const StagedChanges staged(back);
  for (Record& record : records) record.mark(pending);
  staged.publish();
  for (Record& record : records) record.mark(undone);
  return {std::ssize(back), gone};
}

}  // namespace gesso
