#include <ATen/record_function.h>
#include <c10/core/Allocator.h>
#include <gesso/runtime/meta_trace.h>
#include <gesso/runtime/on_host.h>
#include <gesso/runtime/traced_load.h>

#include <limits>

#include "meta.h"

namespace gesso {
namespace {

struct Bytes {
  int64_t live = 0, peak = 0;
};

struct Counters {
  Bytes device, host;
  Load load;
};

Counters counters;
TracedGpu traced_gpu;

/// Meta tensors have no memory, but they ask an allocator for it and give it back when they die.
class CountingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    auto held = std::make_unique<Held>(
        Held{.place = OnHost::active() ? &counters.host : &counters.device, .bytes = static_cast<int64_t>(bytes)});
    held->place->live += held->bytes;
    held->place->peak = std::max(held->place->peak, held->place->live);
    if (!OnHost::active() && bytes > 0) {
      counters.load.bytes += static_cast<double>(bytes);
      ++counters.load.tensors;
      if (traced_gpu.allocate) held->block = traced_gpu.allocate(held->bytes);
    }
    return {nullptr, held.release(), &release, at::kMeta};
  }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {}

 private:
  struct Held {
    Bytes* place;
    int64_t bytes;
    std::shared_ptr<void> block;
  };

  static void release(void* context) {
    const std::unique_ptr<Held> held(static_cast<Held*>(context));
    held->place->live -= held->bytes;
  }
};

std::unique_ptr<at::ObserverContext> count_matrix_product(const at::RecordFunction& call) {
  const std::string_view name = call.name();
  const bool adds = name == "aten::addmm" || name == "aten::addmm_" || name == "aten::baddbmm";
  if (!adds && name != "aten::mm" && name != "aten::bmm") return nullptr;
  const Tensor& left = call.inputs()[adds ? 1 : 0].toTensor();
  const Tensor& right = call.inputs()[adds ? 2 : 1].toTensor();
  if (left.is_meta()) counters.load.products += 2.0 * static_cast<double>(left.numel() * right.size(-1));
  return nullptr;
}

}  // namespace

void meta::count_flops(double flops) { counters.load.convolutions += flops; }

void meta::count_attention(double flops) { counters.load.attention += flops; }

const TracedGpu& meta::gpu() { return traced_gpu; }

MetaTrace::MetaTrace(TracedGpu gpu)
    : bytes_before_(counters.device.live),
      host_bytes_before_(counters.host.live),
      callback_(at::addThreadLocalCallback(at::RecordFunctionCallback(count_matrix_product).needsInputs(true))) {
  static CountingAllocator allocator;
  c10::SetAllocator(at::kMeta, &allocator, std::numeric_limits<uint8_t>::max());
  traced_gpu = std::move(gpu);
  restart();
}

MetaTrace::~MetaTrace() {
  at::removeCallback(callback_);
  traced_gpu = {};
}

void MetaTrace::restart() {
  counters.device.peak = counters.device.live;
  counters.host.peak = counters.host.live;
  counters.load = {};
}

int64_t MetaTrace::live_bytes() const { return counters.device.live - bytes_before_; }
int64_t MetaTrace::peak_bytes() const { return counters.device.peak - bytes_before_; }
int64_t MetaTrace::live_host_bytes() const { return counters.host.live - host_bytes_before_; }
int64_t MetaTrace::peak_host_bytes() const { return counters.host.peak - host_bytes_before_; }
double MetaTrace::flops() const { return counters.load.flops(); }
double MetaTrace::attention_flops() const { return counters.load.attention; }

Load traced_load() { return counters.load; }

}  // namespace gesso
