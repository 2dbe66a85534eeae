#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "util/place.h"

/// The parts of c10d that Gesso uses.
namespace gesso {

using StorePointer = c10::intrusive_ptr<c10d::Store>;
using BackendPointer = c10::intrusive_ptr<c10d::Backend>;

/// A collective may wait for any time, since another rank may be busy. The heartbeat decides when a run is stuck.
inline constexpr std::chrono::hours collective_timeout{24 * 7};

/// Returns once every rank has come. An `Error` that names those which have not, after `timeout`.
StorePointer meet(const Meeting& meeting, std::chrono::seconds timeout);

/// The address that this rank offers to the others, once all have come.
std::string own_address(const StorePointer& store, const Meeting& meeting);

/// The members of a group call these together, with a part of the store that is the group's own.
BackendPointer connect_gloo(const StorePointer& store, int rank, int ranks, const std::string& address);
/// It returns once NCCL has connected the GPUs and taken its memory.
BackendPointer connect_nccl(const StorePointer& store, int rank, int ranks, at::Device device);

/// The way out of a failure of NCCL's with this message.
std::string nccl_advice(const std::string& message);

}  // namespace gesso
