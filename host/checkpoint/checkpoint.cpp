#include "checkpoint/checkpoint.h"

#include <gesso/error.h>
#include <gesso/log.h>
#include <gesso/runtime/on_host.h>

#include "checkpoint/run_folder.h"
#include "files/atomic_write.h"
#include "files/digest.h"
#include "files/safetensors.h"
#include "report/watchdog.h"

namespace gesso {
namespace {

constexpr int64_t format_version = 1;
constexpr const char* state_name = "state.json";
constexpr std::array kinds{std::pair("weights", &Snapshot::weights), std::pair("optimizer", &Snapshot::optimizer)};

std::string file_name(const char* kind, int64_t rank) {
  return concat(kind, rank > 0 ? concat("-", rank) : "", ".safetensors");
}

/// Not damage, so an older checkpoint must not take its place.
struct TooNew : Error {
  using Error::Error;
};

/// Replicas that have drifted apart mean faulty hardware or an optimizer that is not deterministic.
void compare_replicas(const Pieces& weights, World& world, const World::Mesh& mesh) {
  const auto differing = [&](const Group& group, bool shards) -> int64_t {
    if (group.size() == 1) return 0;
    const OnHost host;
    Digest own;
    for (const auto& [name, piece] : weights) {
      if (piece.run.has_value() == shards) own.add(bytes_of(piece.tensor.cpu().contiguous()));
      note_progress();
    }
    const std::vector<std::string> all = group.exchange(own.hex());
    return all[group.rank()] != all[0] ? 1 : 0;
  };
  const int64_t faults = differing(mesh.all, false) + differing(mesh.replicas, true);
  world.together([&] {
    if (faults > 0) {
      fail("Its weights differ from those of the rank that should have the same, so they were not saved. ",
           "Check that GPU, and any optimizer from a plugin.");
    }
  });
}

/// Returns the files' checksums as JSON.
std::string write_own_files(const fs::path& folder, const Snapshot& snapshot, const World::Mesh& mesh) {
  Json sums;
  for (const auto& [kind, pieces] : kinds) {
    Pieces own;
    for (size_t index = 0; const auto& [name, piece] : snapshot.*pieces) {
      if ((piece.run ? mesh.replicas : mesh.all).takes(index++) && (!piece.run || piece.tensor.size(0) > 0))
        own[name] = piece;
    }
    const std::string name = file_name(kind, mesh.all.rank());
    write_pieces(folder / name, own);
    sums[name] = digest_file(folder / name);
  }
  return to_text(sums);
}

void write_state(const fs::path& folder, const RunState& state, const std::vector<std::string>& sums_by_rank) {
  const Json fields{{"step", state.step},
                    {"ranks", sums_by_rank.size()},
                    {"global_batch", state.global_batch},
                    {"family", state.family},
                    {"quantize", state.quantize},
                    {"data", state.data},
                    {"settings", state.settings},
                    {"counters", nlohmann::json(state.counters)}};
  Json sums{{"state", digest(to_text(fields))}};
  for (const std::string& of_rank : sums_by_rank) sums.update(Json::parse(of_rank));
  write_file(folder / state_name,
             to_text({{"version", format_version}, {"state", fields}, {"checksums", sums}}, 2) + "\n");
}

}  // namespace

Checkpoint::Checkpoint(fs::path folder, World& world) : folder_(std::move(folder)) {
  const auto damaged = [&](const auto&... why) {
    fail("The checkpoint ", folder_.string(), " is damaged: ", why..., ".");
  };
  const auto existing = [&](const std::string& name) {
    if (!fs::exists(folder_ / name)) fail(folder_.string(), " is not a whole checkpoint: it has no ", name, ".");
    return folder_ / name;
  };
  try {
    const Json file = Json::parse(MappedFile(existing(state_name)).bytes());
    if (file.at("version").get<int64_t>() > format_version) {
      throw TooNew(concat("The checkpoint ", folder_.string(), " has format version ", file["version"],
                          ", but this Gesso reads up to version ", format_version, ". Upgrade Gesso."));
    }
    const Json& state = file.at("state");
    const Json& sums = file.at("checksums");
    const auto check = [&](const std::string& name, const std::string& found) {
      if (!sums.contains(name) || sums[name] != found) damaged("the checksum of ", name, " does not match");
    };
    check("state", digest(to_text(state)));
    ranks_ = state.at("ranks");
    if (ranks_ < 1 || ranks_ > std::ssize(sums)) damaged(state_name, " does not list its files");
    world.together([&] {
      for (int64_t index = 0; index < 2 * ranks_; ++index, note_progress()) {
        const std::string name = file_name(kinds.at(index / ranks_).first, index % ranks_);
        if (world.all().takes(index)) check(name, digest_file(existing(name)));
      }
    });
    state_ = {.step = state.at("step"),
              .global_batch = state.at("global_batch"),
              .family = state.at("family"),
              .quantize = state.at("quantize"),
              .data = state.at("data"),
              .settings = state.at("settings"),
              .counters = nlohmann::json(state.at("counters"))};
  } catch (const Json::exception&) {
    damaged(state_name, " does not parse");
  }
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

// Rank 0 makes the temporary folder, and names it only after every rank's files are in it.
void Checkpoint::write(const fs::path& folder, const RunState& state, const Snapshot& snapshot, World& world,
                       const World::Mesh& mesh) {
  compare_replicas(snapshot.weights, world, mesh);
  const auto fill = [&](const fs::path& known_to_leader) {
    const fs::path temporary = world.from_leader(known_to_leader);
    std::string sums;
    world.together([&] { sums = write_own_files(temporary, snapshot, mesh); });
    const std::vector<std::string> all = world.all().exchange(sums);
    if (world.leads()) write_state(temporary, state, all);
  };
  world.leads() ? write_folder(folder, fill) : fill({});
}

void Checkpoint::restore(const Snapshot& live) const {
  for (const auto& [kind, pieces] : kinds) {
    std::vector<fs::path> files(ranks_);
    for (int64_t rank = 0; rank < ranks_; ++rank) files[rank] = folder_ / file_name(kind, rank);
    read_pieces(files, live.*pieces);
  }
}

}  // namespace gesso
