#include "graph_runner.h"

#ifdef GESSO_CUDA_KERNELS

#include <ATen/DeviceAccelerator.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <gesso/log.h>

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

class GraphRunner final : public PassRunner {
 public:
  explicit GraphRunner(at::Device device)
      : device_(device),
        stream_(c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(device)),
        pool_(at::cuda::graph_pool_handle()) {}

  Tensor run(const Pass& pass, const TensorMap& inputs, bool frequent) override {
    if (!frequent || given_up_) return pass(inputs);
    std::string shapes;
    for (const auto& [name, tensor] : inputs) shapes += concat(name, tensor.sizes());
    if (const auto known = graphs_.find(shapes); known != graphs_.end()) return known->second->replay(inputs);

    auto captured = std::make_unique<Captured>();
    for (const auto& [name, tensor] : inputs) captured->inputs[name] = tensor.clone();
    const double expected = warm_up(pass, *captured);
    try {
      capture(pass, *captured);
      Tensor loss = captured->replay(inputs);
      if (std::fabs(loss.item<double>() - expected) > 0.01 * std::fabs(expected))
        fail("its loss differs from a plain pass's");
      graphs_[shapes] = std::move(captured);
      return loss;
    } catch (const std::exception& error) {
      if (ends_the_device(error)) throw;
      given_up_ = true;
      graphs_.clear();
      log::warn(concat("Capturing a CUDA graph failed with \"", first_line(error), "\". Passes run kernel by kernel."));
      throw Repeat(first_line(error));
    }
  }

 private:
  void on_own_stream(const std::function<void()>& work) const {
    at::accelerator::synchronizeDevice(device_.index());
    const c10::StreamGuard guard(stream_);
    work();
    at::accelerator::synchronizeDevice(device_.index());
  }

  /// A pass with a factor of 0 changes no gradient. It lets the libraries make their plans and workspaces, and the
  /// kernels run their probes, none of which may happen in a capture.
  double warm_up(const Pass& pass, const Captured& captured) const {
    double loss = 0;
    captured.inputs.at("factor").zero_();
    on_own_stream([&] { loss = pass(captured.inputs).item<double>(); });
    at::accelerator::emptyCache();
    return loss;
  }

  void capture(const Pass& pass, Captured& captured) const {
    on_own_stream([&] {
      // Relaxed, because the thread that prepares the next batch may pin memory meanwhile.
      captured.graph.capture_begin(pool_, cudaStreamCaptureModeRelaxed);
      std::exception_ptr failure;
      try {
        captured.loss = pass(captured.inputs);
      } catch (...) {
        failure = std::current_exception();
      }
      captured.graph.capture_end();
      if (failure) std::rethrow_exception(failure);
    });
  }

  at::Device device_;
  c10::Stream stream_;
  c10::MempoolId_t pool_;
  std::map<std::string, std::unique_ptr<Captured>> graphs_;
  bool given_up_ = false;
};

}  // namespace

std::unique_ptr<PassRunner> graph_runner(at::Device device) { return std::make_unique<GraphRunner>(device); }

}  // namespace fused

#else

std::unique_ptr<gesso::PassRunner> fused::graph_runner(at::Device /*device*/) { return nullptr; }

#endif
