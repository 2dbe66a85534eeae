#pragma once

#include "checkpoint/export.h"
#include "run/sampler.h"

namespace gesso {

/// Draws some prompts with a run's base model, and with each of its exports at each strength.
class Grid {
 public:
  /// It checks the prompts and the exports' headers, and reads no weight.
  Grid(const Config& config, std::vector<SavedExport> exports, std::vector<double> strengths,
       const std::vector<Prompt>& prompts, AdapterKinds readers);

  const ModelInfo& info() const { return base_.info(); }
  /// One for each prompt.
  const std::vector<SampleJob>& jobs() const { return jobs_; }

  /// The weights of a cell. The base model is column 0, and has only the first strength.
  struct Variant {
    size_t column = 0, strength = 0;
  };
  /// Gives each image once.
  void draw(const std::function<void(Variant, size_t prompt, const Tensor& pixels)>& take) const;

 private:
  /// On the host, by variant and prompt.
  using Latents = std::vector<std::vector<Tensor>>;

  OpenedModel open(Variant variant) const;
  void attach(const OpenedModel& opened, Variant variant, at::Device device) const;
  Latents denoise_with_adapters(const Sampler& sampler, const EncodedPrompts& plain, Progress& progress) const;
  Latents denoise_with_networks(const Sampler& sampler, EncodedPrompts encoded, Progress& progress) const;

  const Config& config_;
  std::vector<SavedExport> exports_;
  std::vector<double> strengths_;
  AdapterKinds readers_;
  OpenedModel base_;
  std::vector<Variant> variants_;            ///< the base model first
  std::vector<SampleJob> jobs_, base_jobs_;  ///< the latter lack the images that only the exports take
};

}  // namespace gesso
