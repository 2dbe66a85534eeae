#include <gesso/fast_path.h>
#include <gesso/log.h>
#include <gesso/plugin.h>
#include <gesso/strategy.h>

#include "fused/attention_backends.h"
#include "fused/fused.h"
#include "graph_runner.h"

namespace {

using namespace gesso;

class Eager final : public Strategy {
 public:
  std::string summary() const override { return "Plain ATen: the definition of every op"; }
  int priority() const override { return 0; }
  std::vector<Kernel> kernels(const Platform& /*platform*/, const Options& /*options*/) const override { return {}; }
};

bool has_own_kernels(const Platform& platform) { return platform.device.is_cpu() || fused::has_cuda_kernels; }

/// Tensor cores want that, and so does oneDNN.
bool prefers_channels_last(const Platform& platform) { return platform.device.is_cpu() || platform.type != at::kFloat; }

/// A GPU that is not here is taken to be a recent one.
bool has_capability(const Platform& platform, int needed) {
  return has_own_kernels(platform) &&
         (platform.capability == 0 ? platform.device.is_cuda() : platform.capability >= needed);
}

/// LibTorch's fp8 product with a scale for each row does part of its work outside the stream at compute capability 8.9,
/// which a graph would miss, and can fail at 12.0.
bool has_one_kernel_for(const std::string& matmul, const Platform& platform) {
  if (matmul != "fp8") return platform.type != at::kFloat && has_capability(platform, 80);
  return platform.type == at::kBFloat16 && has_capability(platform, 90) && platform.capability < 110;
}

class Fused : public Strategy, ReadsLoraCopies {
 public:
  std::string summary() const override { return "Hand-written kernels that read each tensor once and save little"; }
  int priority() const override { return 10; }

  const void* extension(std::string_view wanted) const override {
    return wanted == ReadsLoraCopies::name ? static_cast<const ReadsLoraCopies*>(this) : nullptr;
  }

  std::function<void()> copier(const std::vector<Copy>& copies) const override { return fused::lora_copier(copies); }

  std::vector<Option> options() const override {
    return {{.name = "attention",
             .type = OptionType::text,
             .fallback = "auto",
             .help = "The first back end for attention; auto is cuDNN where PyTorch prefers it, and otherwise flash",
             .words = {"auto", "cudnn", "flash", "efficient", "plain"}},
            {.name = "matmul",
             .type = OptionType::text,
             .fallback = "exact",
             .help = "The others run the products of frozen weights in 8 bits, which changes the numbers; int8-rotated "
                     "spreads outliers first",
             .words = {"exact", "int8", "fp8", "int8-rotated"}},
            {.name = "remake",
             .type = OptionType::boolean,
             .fallback = true,
             .help = "Whether backward may compute norms and activations again, in place of keeping their results"}};
  }

  StrategyTraits traits(const Platform& platform, const Options& options) const override {
    StrategyTraits traits{.channels_last = prefers_channels_last(platform)};
    const auto& attention = options.get<std::string>("attention");
    if (const std::string obstacle = fused::attention_obstacle(attention, platform); !obstacle.empty())
      traits.obstacle = concat("compile.attention is \"", attention, "\", and ", obstacle);
    const auto& matmul = options.get<std::string>("matmul");
    if (matmul == "exact") return traits;
    traits.frozen_format = matmul;
    const int needed = matmul == "fp8" ? 89 : 75;
    if (platform.capability > 0 && platform.capability < needed) {
      traits.obstacle = concat("compile.matmul = \"", matmul, "\" needs a GPU of compute capability ", needed / 10.0,
                               ", and ", platform.device, " has ", platform.capability / 10.0);
    }
    if (!has_own_kernels(platform)) traits.obstacle = "compile.matmul needs a Gesso that was built with nvcc";
    return traits;
  }

  std::vector<Kernel> kernels(const Platform& platform, const Options& options) const override {
    const fused::Settings settings{.remake = options.get<bool>("remake"),
                                   .own_kernels = has_own_kernels(platform),
                                   .tensor_cores = has_capability(platform, 80),
                                   .channels_last = prefers_channels_last(platform),
                                   .tuner = tuner(platform)};
    std::vector<Kernel> all = fused::attention_kernels(options.get<std::string>("attention"), platform, settings);
    const auto add = [&]<class Op>(Tensor (*fast)(const Op&, const fused::Settings&), const char* label = "fused") {
      all.push_back(make_kernel<Op>(label, [fast, settings](const Op& op) { return fast(op, settings); }));
    };
    const auto& matmul = options.get<std::string>("matmul");
    if (matmul != "exact" && has_one_kernel_for(matmul, platform))
      add(fused::linear_in_one_8_bit_kernel, "fused 8-bit");
    if (matmul != "exact") add(fused::linear_in_8_bits, "8-bit");
    add(fused::linear);
    add(fused::convolution);
    add(fused::layer_norm);
    add(fused::group_norm);
    add(fused::concatenate);
    if (!has_own_kernels(platform)) {
      log::warn("This Gesso was built without nvcc, so norms, rotations and gates run as plain ATen on the GPU.");
      fast_path::unsuited("fused kernels for norms, rotations and gates", "this Gesso was built without nvcc");
      return all;
    }
    add(fused::rms_norm);
    add(fused::norm_modulate);
    add(fused::norm_rope);
    add(fused::activate);
    add(fused::gated_activation);
    add(fused::gated_residual);
    add(fused::residual);
    add(fused::joint_attention);
    add(fused::concat_activation);
    add(fused::rms_modulate);
    add(fused::sigmoid_gate);
    add(fused::dequantize);
    return all;
  }

 protected:
  virtual std::shared_ptr<fused::Tuner> tuner(const Platform& /*platform*/) const { return nullptr; }
};

class Autotune final : public Fused {
 public:
  std::string summary() const override {
    return "fused, with each product, convolution and attention timed and chosen by shape";
  }
  /// Below fused, because timing takes a while, and its choices make the last bits depend on the machine's load.
  int priority() const override { return 5; }

 protected:
  std::shared_ptr<fused::Tuner> tuner(const Platform& platform) const override {
    return std::make_shared<fused::Tuner>(platform);
  }
};

class CudaGraph final : public Fused {
 public:
  std::string summary() const override {
    return "fused, with whole micro-batches captured and replayed as CUDA graphs";
  }
  int priority() const override { return 20; }

  const void* extension(std::string_view wanted) const override {
    return wanted == has_one_pool ? this : Fused::extension(wanted);
  }

  StrategyTraits traits(const Platform& platform, const Options& options) const override {
    StrategyTraits traits = Fused::traits(platform, options);
    traits.fixes_addresses = true;
    if (!fused::has_cuda_kernels) traits.obstacle = "it needs a Gesso that was built with nvcc";
    if (!platform.device.is_cuda()) traits.obstacle = "it needs a GPU, and train.device is the CPU";
    return traits;
  }

  std::unique_ptr<PassRunner> pass_runner(const Platform& platform, const Options& /*options*/) const override {
    return fused::graph_runner(platform.device);
  }
};

}  // namespace

GESSO_PLUGIN("compile", GESSO_VERSION, "compile:eager compile:fused compile:autotune compile:cuda-graph") {
  registry.add("eager", std::make_unique<Eager>());
  registry.add("fused", std::make_unique<Fused>());
  registry.add("autotune", std::make_unique<Autotune>());
  registry.add("cuda-graph", std::make_unique<CudaGraph>());
}
