#include "graph_runner.h"

#ifdef GESSO_CUDA_KERNELS

#include <ATen/DeviceAccelerator.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/util/ScopeExit.h>
#include <gesso/fast_path.h>

namespace fused {

using namespace gesso;

namespace {

struct Captured {
  at::cuda::CUDAGraph graph;
  TensorMap inputs;
  Tensor loss;

  Tensor replay(const TensorMap& given) {
    for (const auto& [name, tensor] : inputs) tensor.copy_(given.at(name), /*non_blocking=*/true);
    graph.replay();
    return loss.clone();  // the graphs share a pool, so the next one may overwrite it
  }
};

struct Memory {
  int64_t free, reserved;
};

class GraphRunner final : public PassRunner {
 public:
  explicit GraphRunner(at::Device device) : device_(device), stream_(capture_stream(device)) {}

  Tensor run(const Pass& pass, const TensorMap& inputs, bool frequent) override {
    if (!frequent) {
      fast_path::unsuited("CUDA graphs for some micro-batches",
                          "only full micro-batches of the commonest buckets are captured");
      return uncaptured(pass, inputs);
    }
    std::string shapes;
    for (const auto& [name, tensor] : inputs) shapes += concat(name, tensor.sizes());
    if (const auto known = graphs_.find(shapes); known != graphs_.end()) return known->second->replay(inputs);
    if (!captures_more_) return uncaptured(pass, inputs);

    auto captured = std::make_unique<Captured>();
    for (const auto& [name, tensor] : inputs) captured->inputs[name] = tensor.clone();
    const double expected = warm_up(pass, *captured);
    try {
      const Memory before = memory();
      capture(pass, *captured);
      Tensor loss = captured->replay(inputs);
      if (std::fabs(loss.item<double>() - expected) > 0.01 * std::fabs(expected))
        fail("its loss differs from a plain micro-batch's");
      graphs_[shapes] = std::move(captured);
      fast_path::taken("CUDA graphs", "whole micro-batches");
      check_room(before);
      return loss;
    } catch (const std::exception& error) {
      if (is_out_of_memory(error) || ends_the_device(error)) throw;
      captures_more_ = false;
      captured.reset();
      at::cuda::clearCublasWorkspaces();
      forget_graphs();
      fast_path::failed("CUDA graphs", concat("Capturing a CUDA graph failed with \"", first_line(error),
                                              "\". Micro-batches run kernel by kernel."));
      throw Repeat(first_line(error));
    }
  }

 private:
  /// Each stream keeps workspaces of the libraries', so all runners of a process share one.
  static c10::Stream capture_stream(at::Device device) {
    static const c10::Stream only = c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(device);
    return only;
  }

  /// Also after a failure, the other stream goes on only once this one's work is done.
  void on_own_stream(const std::function<void()>& work) const {
    const c10::Stream usual = at::accelerator::getCurrentStream(device_.index());
    const auto order = [](c10::Stream first, c10::Stream second) {
      c10::Event done(at::kCUDA);
      done.record(first);
      done.block(second);
    };
    order(usual, stream_);
    const c10::StreamGuard guard(stream_);
    try {
      work();
    } catch (const std::exception& error) {
      if (!ends_the_device(error)) order(stream_, usual);
      throw;
    }
    order(stream_, usual);
  }

  void forget_graphs() {
    graphs_.clear();
    pool_ = at::cuda::graph_pool_handle();
    pool_bytes_ = 0;
    at::accelerator::emptyCache();
  }

  /// Between replays the graphs' pool is free, so a micro-batch that runs kernel by kernel takes its memory from there.
  /// Whatever it leaves behind, such as a library's workspace, a replay would overwrite: the graphs are then made anew.
  Tensor uncaptured(const Pass& pass, const TensorMap& inputs) {
    if (graphs_.empty()) return pass(inputs);
    Tensor loss = at::empty({}, at::device(device_).dtype(at::kFloat));
    const auto allocations = [&] { return at::accelerator::getDeviceStats(device_.index()).allocation[0].current; };
    const int64_t before = allocations();
    {
      c10::cuda::CUDACachingAllocator::beginAllocateToPool(
          device_.index(), pool_, [own = stream_.native_handle()](cudaStream_t stream) { return stream == own; });
      const auto leave = c10::make_scope_exit([&] {
        c10::cuda::CUDACachingAllocator::endAllocateToPool(device_.index(), pool_);
        c10::cuda::CUDACachingAllocator::releasePool(device_.index(), pool_);
      });
      on_own_stream([&] { loss.copy_(pass(inputs)); });
    }
    if (allocations() > before) forget_graphs();
    return loss;
  }

  /// A micro-batch with a factor of 0 changes no gradient. It lets the libraries make their plans and workspaces, and
  /// the kernels run their probes, none of which may happen in a capture. Memory that one stream has cached is of no
  /// use to another, so it is returned before and after.
  double warm_up(const Pass& pass, const Captured& captured) {
    double loss = 0;
    captured.inputs.at("factor").zero_();
    at::accelerator::emptyCache();
    if (graphs_.empty()) {
      on_own_stream([&] { loss = pass(captured.inputs).item<double>(); });
    } else {
      loss = uncaptured(pass, captured.inputs).item<double>();
    }
    at::accelerator::emptyCache();
    return loss;
  }

  void capture(const Pass& pass, Captured& captured) const {
    on_own_stream([&] {
      // Relaxed, because the thread that prepares the next batch may pin memory meanwhile.
      captured.graph.capture_begin(pool_, cudaStreamCaptureModeRelaxed);
      std::exception_ptr first_failure;
      try {
        captured.loss = pass(captured.inputs);
      } catch (...) {
        first_failure = std::current_exception();
      }
      try {
        captured.graph.capture_end();
      } catch (...) {
        if (!first_failure) first_failure = std::current_exception();
        leave_failed_capture();
      }
      if (first_failure) std::rethrow_exception(first_failure);
    });
  }

  /// After an invalidated capture, LibTorch 2.11 throws before it leaves the pool. Both allocators would then keep the
  /// pool for good and never empty their caches, and the generator would still take itself to be in a capture.
  void leave_failed_capture() const {
    try {
      c10::cuda::CUDACachingAllocator::endAllocateToPool(device_.index(), pool_);
    } catch (const c10::Error&) {
      return;  // it failed later, or is a version that leaves the pool itself
    }
    c10::cuda::CUDACachingAllocator::releasePool(device_.index(), pool_);
    at::getHostAllocator(at::kCUDA)->end_allocate_to_pool(pool_);
    at::getHostAllocator(at::kCUDA)->release_pool(pool_);
    at::Generator generator = at::cuda::detail::getDefaultCUDAGenerator(device_.index());
    generator.graphsafe_set_state(generator.clone());
  }

  Memory memory() const {
    return {.free = static_cast<int64_t>(at::accelerator::getMemoryInfo(device_.index()).first),
            .reserved = at::accelerator::getDeviceStats(device_.index()).reserved_bytes[0].current};
  }

  /// The driver keeps a graph outside the allocator, and so outside the budget. Another is captured only if
  /// there is room for two, and for the pool to grow as it does for a bucket with a few more pixels.
  void check_room(const Memory& before) {
    const Memory after = memory();
    pool_bytes_ += after.reserved - before.reserved;
    const int64_t graph_bytes = (before.free + before.reserved) - (after.free + after.reserved);
    if (after.free >= pool_bytes_ / 16 + 2 * graph_bytes) return;
    captures_more_ = false;
    fast_path::unsuited("CUDA graphs for more buckets",
                        concat("the driver takes ", graph_bytes >> 20, " MiB for each, and too little VRAM is left"));
  }

  at::Device device_;
  c10::Stream stream_;
  c10::MempoolId_t pool_ = at::cuda::graph_pool_handle();
  std::map<std::string, std::unique_ptr<Captured>> graphs_;
  int64_t pool_bytes_ = 0;
  bool captures_more_ = true;
};

}  // namespace

std::unique_ptr<PassRunner> graph_runner(at::Device device) { return std::make_unique<GraphRunner>(device); }

}  // namespace fused

#else

std::unique_ptr<gesso::PassRunner> fused::graph_runner(at::Device /*device*/) { return nullptr; }

#endif
