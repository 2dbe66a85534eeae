#include <ATen/record_function.h>
#include <c10/core/Allocator.h>
#include <gesso/runtime/meta_trace.h>

#include <limits>

#include "meta.h"

namespace gesso {
namespace {

struct Counters {
  int64_t live = 0, peak = 0;
  double flops = 0;
};

Counters counters;

/// Meta tensors have no memory, but they ask an allocator for it and give it back when they die.
class CountingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    auto size = std::make_unique<int64_t>(bytes);
    counters.live += *size;
    counters.peak = std::max(counters.peak, counters.live);
    return {nullptr, size.release(), &release, at::kMeta};
  }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {}

 private:
  static void release(void* context) { counters.live -= *std::unique_ptr<int64_t>(static_cast<int64_t*>(context)); }
};

std::unique_ptr<at::ObserverContext> count_matrix_product(const at::RecordFunction& call) {
  const std::string_view name = call.name();
  const bool adds = name == "aten::addmm" || name == "aten::addmm_" || name == "aten::baddbmm";
  if (!adds && name != "aten::mm" && name != "aten::bmm") return nullptr;
  const Tensor& left = call.inputs()[adds ? 1 : 0].toTensor();
  const Tensor& right = call.inputs()[adds ? 2 : 1].toTensor();
  if (left.is_meta()) meta::count_flops(2.0 * static_cast<double>(left.numel() * right.size(-1)));
  return nullptr;
}

}  // namespace

void meta::count_flops(double flops) { counters.flops += flops; }

MetaTrace::MetaTrace()
    : bytes_before_(counters.live),
      callback_(at::addThreadLocalCallback(at::RecordFunctionCallback(count_matrix_product).needsInputs(true))) {
  static CountingAllocator allocator;
  c10::SetAllocator(at::kMeta, &allocator, std::numeric_limits<uint8_t>::max());
  restart();
}

MetaTrace::~MetaTrace() { at::removeCallback(callback_); }

void MetaTrace::restart() {
  counters.peak = counters.live;
  counters.flops = 0;
}

int64_t MetaTrace::live_bytes() const { return counters.live - bytes_before_; }
int64_t MetaTrace::peak_bytes() const { return counters.peak - bytes_before_; }
double MetaTrace::flops() const { return counters.flops; }

}  // namespace gesso
