#include "memory/transfer.h"

#include <ATen/ceil_div.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <gesso/error.h>
#include <gesso/fast_path.h>

#include <bit>
#include <future>

#include "memory/driver.h"
#include "memory/pool.h"

namespace gesso {
namespace {

constexpr int64_t page = 4096, own_pages_from = 1 << 20;

int64_t power_of_two_for(int64_t size) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size))); }

void note_refusal() {
  fast_path::failed("pinned memory", "The driver refuses to pin more RAM, so some copies to the GPU are slower.");
}

Tensor briefly_pinned(at::IntArrayRef shape, at::ScalarType type, at::Device device) {
  const OnHost host;
  if (device.is_meta()) return at::empty(shape, at::device(at::kMeta).dtype(type));
  try {
    return at::empty(shape, at::dtype(type).pinned_memory(device.is_cuda()));
  } catch (const c10::Error& error) {
    if (!device.is_cuda() || ends_the_device(error)) throw;
    note_refusal();
    return at::empty(shape, type);
  }
}

}  // namespace

// LibTorch rounds pinned buffers up to a power of two, which would waste a third of a model's worth of memory.
int64_t pinned_size(int64_t bytes) {
  return bytes < own_pages_from ? power_of_two_for(bytes) : at::round_up(bytes, page);
}

Tensor host_empty(at::IntArrayRef shape, at::ScalarType type, at::Device device) {
  const int64_t bytes = pinned_size(c10::multiply_integers(shape) * static_cast<int64_t>(at::elementSize(type)));
  if (!device.is_cuda() || bytes < own_pages_from) return briefly_pinned(shape, type, device);
  void* data = std::aligned_alloc(page, bytes);
  if (data == nullptr) throw std::bad_alloc();
  const bool pinned = driver::pin(data, bytes);
  if (!pinned) note_refusal();
  const auto release = [pinned](void* start) {
    if (pinned) driver::unpin(start);
    std::free(start);
  };
  return at::from_blob(data, shape, release, type);
}

// LibTorch also reuses a pinned buffer only for the same power of two. Pieces of one size serve every bucket.
std::function<Tensor()> offload_to_host(const Tensor& x) {
  const int64_t length = std::min((4 << 20) / x.element_size(), power_of_two_for(x.numel()));
  std::vector<Tensor> pieces;
  for (const Tensor& part : x.reshape(-1).split(length)) {
    const Tensor room = briefly_pinned({length}, x.scalar_type(), x.device());
    pieces.push_back(room.slice(0, 0, part.numel()).copy_(part, /*non_blocking=*/true));
  }
  return [pieces, length, shape = x.sizes().vec(), options = x.options()] {
    Tensor back = at::empty(shape, options);
    const std::vector<Tensor> parts = back.view(-1).split(length);
    for (size_t i = 0; i < parts.size(); ++i) parts[i].copy_(pieces[i], /*non_blocking=*/true);
    return back;
  };
}

Tensor moved_to_host(const Tensor& x) { return host_empty(x.sizes(), x.scalar_type(), x.device()).copy_(x); }

Tensor ready_for(const Tensor& x, at::Device device) {
  return device.is_cuda() ? briefly_pinned(x.sizes(), x.scalar_type(), device).copy_(x) : x;
}

Tensor to_device(const Tensor& x, at::Device device) {
  return at::empty(x.sizes(), x.options().device(device)).copy_(x, /*non_blocking=*/true);
}

struct Uploader::State {
  at::Device device;
  std::optional<c10::Stream> stream;
  /// The staging ring: the host fills one buffer while the device reads the other.
  std::array<Tensor, 2> buffers;
  std::array<c10::Event, 2> emptied{c10::Event(at::kCUDA), c10::Event(at::kCUDA)};
  size_t turn = 0;
  std::mutex mutex;

  void stage(const Tensor& to, const Tensor& from) {
    const int64_t bytes = stream ? 32 << 20 : 1 << 10;
    const int64_t length = bytes / to.element_size();
    const Tensor source = from.reshape(-1);
    for (int64_t start = 0; start < to.numel(); start += length, turn = 1 - turn) {
      if (!buffers[turn].defined()) buffers[turn] = briefly_pinned({bytes}, at::kByte, device);
      const Tensor part = to.view(-1).slice(0, start, start + length);
      if (stream) emptied[turn].synchronize();
      part.copy_(
          buffers[turn].view(to.scalar_type()).slice(0, 0, part.numel()).copy_(source.slice(0, start, start + length)),
          true);
      if (stream) emptied[turn].record(*stream);
    }
  }

  void run(const std::vector<Copy>& copies) {
    const std::scoped_lock lock(mutex);
    const at::NoGradGuard no_grad;
    const OnHost host;
    for (const Copy& copy : copies) {
      const bool direct = copy.pinned || !(stream || pool::is_strict());
      direct ? void(copy.to.copy_(copy.from(), true)) : stage(copy.to, copy.from());
    }
  }
};

Uploader::Uploader(at::Device device) : state_(new State{.device = device}) {
  if (device.is_cuda()) state_->stream = c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(device);
}

std::function<void()> Uploader::start(std::vector<Copy> copies) const {
  if (state_->device.is_meta()) return [] {};
  // A CPU has nothing to do the copying beside its work.
  if (!state_->stream) return [state = state_, copies = std::move(copies)] { state->run(copies); };

  const auto main_stream = [device = state_->device] {
    return c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device);
  };
  // Work that is already queued may still use the memory that these copies go to.
  const auto free_to_write = std::make_shared<c10::Event>(at::kCUDA);
  const auto landed = std::make_shared<c10::Event>(at::kCUDA);
  free_to_write->record(main_stream());
  const std::shared_future<void> queued =
      std::async(std::launch::async, [=, state = state_, copies = std::move(copies)] {
        const c10::StreamGuard guard(*state->stream);
        free_to_write->block(*state->stream);
        state->run(copies);
        landed->record(*state->stream);
      });
  return [=] {
    queued.get();
    landed->block(main_stream());
  };
}

}  // namespace gesso
