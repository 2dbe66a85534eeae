#include "checkpoint/checkpoint.h"

#include <gesso/error.h>
#include <gesso/log.h>

#include "checkpoint/run_folder.h"
#include "config/migration.h"
#include "files/digest.h"
#include "files/mapped_file.h"
#include "model/opened_model.h"
#include "util/watchdog.h"

namespace gesso {

Checkpoint::Checkpoint(fs::path folder, World& world) : folder_(std::move(folder)) {
  const auto existing = [&](const std::string& name) {
    if (!fs::exists(folder_ / name)) fail(folder_.string(), " is not a whole checkpoint: it has no ", name, ".");
    return folder_ / name;
  };
  file_ = parse_state(MappedFile(existing(state_name)).bytes(), folder_);
  migrate(file_.state.settings);
  world.together([&] {
    for (int64_t index = 0; index < 2 * file_.ranks; ++index, note_progress()) {
      const std::string name = part_file_name(snapshot_parts.at(index / file_.ranks).first, index % file_.ranks);
      if (world.all().takes(index) && file_.checksums[name] != digest_file(existing(name)))
        fail("The checkpoint ", folder_.string(), " is damaged: the checksum of ", name, " does not match.");
    }
  });
}

std::optional<Checkpoint> Checkpoint::newest(const fs::path& run_folder, World& world) {
  std::map<int64_t, fs::path, std::greater<>> by_step;
  std::error_code absent;
  for (const fs::path& entry : fs::directory_iterator(run_folder / "checkpoints", absent)) {
    if (const auto step = checkpoint_step(entry); step && fs::exists(entry / state_name)) by_step[*step] = entry;
  }
  std::string faults;
  for (const auto& [step, folder] : by_step) {
    try {
      Checkpoint found(folder, world);
      if (!faults.empty()) log::warn(concat(faults, "Using the one from step ", step, " instead."));
      return found;
    } catch (const TooNew&) {
      throw;
    } catch (const Error& error) {
      faults += concat(error.what(), " ");
    }
  }
  if (!faults.empty()) fail(faults, "No older one is whole. Restore one from a copy, or start again with --new.");
  return std::nullopt;
}

bool Checkpoint::is_there(const fs::path& folder) {
  try {
    const StateFile file = parse_state(MappedFile(folder / state_name).bytes(), folder);
    return std::ranges::all_of(
        file.checksums, [&](const auto& entry) { return entry.first == "state" || fs::exists(folder / entry.first); });
  } catch (const std::exception&) {
    return false;
  }
}

void Checkpoint::restore(const Snapshot& live, const std::vector<std::string>& passed_over) const {
  for (const auto& [part, pieces] : snapshot_parts) {
    std::vector<fs::path> files(file_.ranks);
    for (int64_t rank = 0; rank < file_.ranks; ++rank) files[rank] = folder_ / part_file_name(part, rank);
    read_pieces(files, live.*pieces, passed_over);
  }
}

std::vector<std::string> unused_names(const OpenedModel& opened) {
  std::vector<std::string> starts;
  for (const auto& network : opened.networks()) {
    for (const std::string& path : network->unused) starts.push_back(concat(network->spec.folder, ".", path, "."));
  }
  return starts;
}

}  // namespace gesso
