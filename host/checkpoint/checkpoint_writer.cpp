#include "checkpoint/checkpoint_writer.h"

#include <gesso/runtime/on_host.h>

#include "files/digest.h"
#include "files/safetensors.h"
#include "util/progress.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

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

Snapshot own_share(const Snapshot& snapshot, const World::Mesh& mesh, bool copied) {
  const OnHost host;
  Snapshot own;
  for (const auto& [part, pieces] : snapshot_parts) {
    for (size_t index = 0; const auto& [name, piece] : snapshot.*pieces) {
      if (!(piece.run ? mesh.replicas : mesh.all).takes(index++) || (piece.run && piece.tensor.size(0) == 0)) continue;
      const Tensor& live = piece.tensor;
      (own.*pieces)[name] = {copied ? at::empty(live.sizes(), live.scalar_type()).copy_(live.detach()) : live,
                             piece.run};
      note_progress();
    }
  }
  return own;
}

std::string write_share(const fs::path& folder, Snapshot own, int64_t rank) {
  Json sums;
  for (const auto& [part, pieces] : snapshot_parts) {
    const std::string name = part_file_name(part, rank);
    sums[name] = write_pieces(folder / name, std::exchange(own.*pieces, {}));
  }
  return to_text(sums);
}

}  // namespace

CheckpointWriter::CheckpointWriter(const fs::path& run_folder, RunState state, const Snapshot& snapshot, World& world,
                                   const World::Mesh& mesh, Timing timing)
    : state_(std::move(state)), world_(world) {
  const Stopwatch watch;
  compare_replicas(snapshot.weights, world, mesh);
  world.on_leader([&] { make_folder(draft_.emplace(run_folder / checkpoint_name(step())).path()); });
  const fs::path folder = world.from_leader(draft_ ? draft_->path() : "");
  const bool background = timing == Timing::background;
  const auto write = [this, watch, folder, rank = mesh.all.rank()](Snapshot own) {
    std::string sums = write_share(folder, std::move(own), rank);
    seconds_ = watch.seconds();
    return sums;
  };
  world.together([&] {
    checksums_ = std::async(background ? std::launch::async : std::launch::deferred, write,
                            own_share(snapshot, mesh, background));
  });
}

bool CheckpointWriter::written() const {
  return world_.least(checksums_.wait_for(std::chrono::seconds(0)) == std::future_status::timeout ? 0 : 1) == 1;
}

void CheckpointWriter::commit(RunFolder* folder) {
  std::string own;
  world_.together([&] { own = checksums_.get(); });
  const std::vector<std::string> by_rank = world_.all().exchange(own);
  world_.on_leader([&] {
    folder->require_in_place();
    for (int64_t rank = 0; rank < std::ssize(by_rank); ++rank) {
      for (const auto& [part, pieces] : snapshot_parts) {
        if (const fs::path file = draft_->path() / part_file_name(part, rank); !fs::exists(file))
          fail(file.string(), " was removed while the checkpoint was being written.");
      }
    }
    StateFile file{.state = state_, .ranks = std::ssize(by_rank)};
    for (const std::string& sums : by_rank) file.checksums.merge(Json::parse(sums).get<Metadata>());
    write_file(draft_->path() / state_name, state_text(file));
    folder->add(step(), checkpoint_name(step()), [&](const fs::path&) { draft_->publish(); });
  });
}

}  // namespace gesso
