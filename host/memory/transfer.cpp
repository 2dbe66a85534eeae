#include "memory/transfer.h"

#include <ATen/ceil_div.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/core/thread_pool.h>
#include <gesso/error.h>
#include <gesso/fast_path.h>

#include <bit>
#include <future>

#include "memory/driver.h"
#include "memory/pool.h"

namespace gesso {
namespace {

constexpr int64_t page = 4096, own_pages_from = 1 << 20;

void note_refusal() {
  fast_path::failed("pinned memory", "The driver refuses to pin more RAM, so some copies to the GPU are slower.");
}

}  // namespace

int64_t power_of_two_for(int64_t size) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size))); }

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

Tensor moved_to_host(const Tensor& x) { return host_empty(x.sizes(), x.scalar_type(), x.device()).copy_(x); }

Tensor ready_for(const Tensor& x, at::Device device) {
  return device.is_cuda() ? briefly_pinned(x.sizes(), x.scalar_type(), device).copy_(x) : x;
}

Tensor to_device(const Tensor& x, at::Device device) {
  return at::empty(x.sizes(), x.options().device(device)).copy_(x, /*non_blocking=*/true);
}

std::function<Tensor()> read_later(const Tensor& x) {
  if (!x.is_cuda()) return [x] { return x; };
  const Tensor copy = briefly_pinned(x.sizes(), x.scalar_type(), x.device()).copy_(x, /*non_blocking=*/true);
  const auto landed = std::make_shared<c10::Event>(at::kCUDA);
  landed->record(current_stream(x.device()));
  return [copy, landed] {
    if (!landed->query()) landed->synchronize();
    return Tensor(copy);
  };
}

c10::Stream current_stream(at::Device gpu) { return c10::impl::VirtualGuardImpl(at::kCUDA).getStream(gpu); }

std::optional<c10::Stream> side_stream(at::Device device) {
  if (!device.is_cuda()) return std::nullopt;
  return c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(device);
}

struct Uploader::State {
  at::Device device;
  std::optional<c10::Stream> stream;
  /// The staging ring: the host fills one buffer while the device reads the other.
  std::array<Tensor, 2> buffers;
  std::array<c10::Event, 2> emptied{c10::Event(at::kCUDA), c10::Event(at::kCUDA)};
  size_t turn = 0;
  c10::ThreadPool thread{stream ? 1 : 0};  ///< reads the files and fills the ring, while the main one launches kernels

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
    const at::NoGradGuard no_grad;
    const OnHost host;
    for (const Copy& copy : copies) {
      const bool direct = copy.pinned || !(stream || pool::is_strict());
      direct ? void(copy.to.copy_(copy.from(), true)) : stage(copy.to, copy.from());
    }
  }
};

Uploader::Uploader(at::Device device) : state_(new State{.device = device, .stream = side_stream(device)}) {}

Uploader::~Uploader() = default;

std::function<void()> Uploader::start(std::vector<Copy> copies) const {
  State* state = state_.get();
  if (state->device.is_meta()) return [] {};
  // A CPU has nothing to do the copying beside its work.
  if (!state->stream) return [state, copies = std::move(copies)] { state->run(copies); };

  struct Upload {
    std::vector<Copy> copies;
    c10::Event free_to_write{at::kCUDA}, landed{at::kCUDA};
    std::shared_future<void> queued;
  };
  const std::shared_ptr<Upload> upload(new Upload{.copies = std::move(copies)}, [](const Upload* done) {
    if (done->queued.valid()) done->queued.wait();
    delete done;
  });
  // Work that is already queued may still use the memory that these copies go to.
  upload->free_to_write.record(current_stream(state->device));
  const auto task = std::make_shared<std::packaged_task<void()>>([state, own = upload.get()] {
    const c10::StreamGuard guard(*state->stream);
    own->free_to_write.block(*state->stream);
    state->run(own->copies);
    own->landed.record(*state->stream);
  });
  upload->queued = task->get_future();
  state->thread.run([task] { (*task)(); });
  return [upload, device = state->device] {
    upload->queued.get();
    upload->landed.block(current_stream(device));
  };
}

}  // namespace gesso
