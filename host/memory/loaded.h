#pragma once

#include <list>
#include <set>

#include "memory/units.h"
#include "model/opened_model.h"
#include "parallel/sharding.h"

namespace gesso {

inline constexpr int64_t all_blocks = std::numeric_limits<int64_t>::max();

/// Where and how a network's weights are held.
struct Placement {
  at::TensorOptions compute;                   ///< the device and the compute type. On the meta device no file is read
  std::optional<at::ScalarType> trained_type;  ///< set if they take gradients
  Format format = Format::plain;  ///< with plain, the frozen block matrices of a quantised file stay as it has them
  fs::path cache_folder;          ///< for quantised weights
  int64_t swapped = 0;            ///< how many of the outermost blocks
  bool mapped = true;             ///< whether frozen ones are swapped from their files, and not from a pinned copy
  bool channels_last = false;
  /// Under FSDP, the weights of which this rank holds only some rows. Their residence is the caller's to give.
  std::map<const WeightState*, Rows> shards;
};

/// The blocks that are inside no other, in their order.
std::vector<BlockState*> outermost_blocks(const Network& network);

/// `count` of them. Those that backward never reaches come first, since they cross the bus half as often. Otherwise
/// they are spread evenly, so that each has time to arrive. A larger count only adds to a smaller one's.
std::vector<BlockState*> swapped_blocks(const Network& network, int64_t count);

/// What it takes without `memory.quantize`.
int64_t frozen_bytes(const WeightState& weight, at::ScalarType type);

/// A network's weights, ready for use until this ends.
class Loaded {
 public:
  Loaded(const OpenedModel& opened, Network& network, const Placement& placement);
  ~Loaded();
  Loaded(const Loaded&) = delete;
  Loaded& operator=(const Loaded&) = delete;

  /// Frees the weights that are on the device only in passing.
  void release() const;
  int64_t device_bytes() const;
  bool on_host(const WeightState& weight) const { return swapped_.contains(&weight); }

 private:
  static void unload(Network* network);

  std::unique_ptr<Network, void (*)(Network*)> network_;
  std::set<const WeightState*> swapped_;
  std::unique_ptr<Units> units_;
};

/// All networks of a frozen encoder.
std::list<Loaded> load_encoder(const OpenedModel& opened, const TextEncoder& encoder, const Placement& placement);

}  // namespace gesso
