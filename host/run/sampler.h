#pragma once

#include <list>

#include "memory/loaded.h"
#include "step/kernels.h"
#include "step/sampling.h"
#include "util/progress.h"

namespace gesso {

/// Some samples' texts and images, in place of a cache.
struct EncodedPrompts final : PromptSource {
  TensorMap text(const Text& text) const override { return texts.at(text); }
  TensorMap input(const InputImage& input) const override { return images.at(input.key()); }

  std::map<Text, TensorMap> texts;
  std::map<std::string, TensorMap> images;
};

/// Draws outside a run. It starts the config's device and kernels. Callers hold one network at a time, and it uses
/// block swap for any that would take most of the budget.
class Sampler {
 public:
  explicit Sampler(const Config& config);

  const Device& device() const { return device_; }

  /// Adds what the jobs need and `encoded` lacks.
  void encode(const OpenedModel& opened, const std::vector<SampleJob>& jobs, EncodedPrompts& encoded) const;

  std::list<Loaded> load(const OpenedModel& opened, const TextEncoder& encoder) const;
  /// Replaces the outputs of that encoder, which is loaded.
  void encode_again(const TextEncoder& encoder, EncodedPrompts& encoded) const;

  /// With any side network.
  std::list<Loaded> load_denoiser(const OpenedModel& opened) const;
  Tensor denoise(const OpenedModel& opened, const SampleJob& job, const EncodedPrompts& encoded,
                 Progress& progress) const;

  Loaded load_decoder(const OpenedModel& opened) const;
  Tensor decode(const OpenedModel& opened, const Tensor& latents, const SampleJob& job) const;

 private:
  ActiveKernels start() const;
  Placement placement_of(const OpenedModel& opened, const Network& network) const;
  void encode_images(const OpenedModel& opened, const std::vector<SampleJob>& jobs, EncodedPrompts& encoded) const;

  const Config& config_;
  Device device_;
  Platform platform_;
  Chosen<Strategy> strategy_;
  std::optional<int64_t> budget_;
  ActiveKernels kernels_;
  StrategyTraits traits_;
  at::NoGradGuard no_grad_;
};

/// An `Error` unless it can be what --out names.
void require_png_name(const fs::path& out);

}  // namespace gesso
