#pragma once

#include <chrono>

#include "parallel/group.h"
#include "util/place.h"

namespace gesso {

/// The ranks of a run, and what they decide together. A run of one process is a world too.
class World {
 public:
  /// Without connections: for one process, or for a plan.
  explicit World(const Place& place) : place_(place), all_(place.rank, place.ranks) {}

  /// Meets the other ranks and runs `work`, which all of them do. When it has ended on all, or failed on any, every
  /// process exits with the same status.
  [[noreturn]] static void run(const Meeting& meeting, std::chrono::seconds timeout,
                               const std::function<void(const std::shared_ptr<World>&)>& work);

  const Place& place() const { return place_; }
  bool alone() const { return place_.ranks == 1; }
  /// Rank 0 keeps the run folder, and reports.
  bool leads() const { return place_.rank == 0; }
  /// For exchanges on the host.
  const Group& all() const { return all_; }

  struct Mesh {
    Group all;
    Group shards;    ///< the ranks that hold one copy of the model between them
    Group replicas;  ///< the ranks that hold the same shard
  };

  /// Connects the GPUs ahead of `mesh`, with or without shards, so that the plan sees what memory NCCL has left.
  void connect_gpus(int64_t shard_ranks, at::Device device);
  bool has_connected_gpus() const { return gpus_connected_; }

  /// With collectives on the device, which must be active. Each call must have the same arguments.
  const Mesh& mesh(int64_t shard_ranks, at::Device device);

  /// Runs `work` and waits for the others. If it throws on any rank, all throw alike, and so stay in step.
  void together(const std::function<void()>& work);
  /// The same, where only rank 0 has work.
  void on_leader(const std::function<void()>& work);
  /// Call it in a handler. Whether every rank is handling this exception.
  bool failed_together() const { return alone() || std::current_exception() == shared_failure_; }

  std::string from_leader(const std::string& text) const { return all_.exchange(leads() ? text : "")[0]; }
  int64_t least(int64_t own) const { return std::ranges::min(all_.exchange(Shape{own})); }
  double sum(double own) const;
  /// The signal that has asked any rank to stop, or 0.
  int agreed_stop_signal() const;

 private:
  struct Links;

  Group connect(const std::string& name, int64_t rank, int64_t size, at::Device device);
  Mesh connect_mesh(int64_t shard_ranks, at::Device device);

  Place place_;
  Group all_;
  std::shared_ptr<Links> links_;
  std::map<std::string, Group> connected_;
  bool gpus_connected_ = false;
  std::optional<Mesh> mesh_;
  std::exception_ptr shared_failure_;
};

}  // namespace gesso
