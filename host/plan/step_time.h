#pragma once

#include "plan/cost.h"

namespace gesso {

/// Calculates how long the plan's traced work takes at some speeds. docs/time.md states how.
class StepTime {
 public:
  /// With the plan's own settings and speeds.
  StepTime(const Plan& plan, const Network& denoiser);
  StepTime(const Plan& plan, const Network& denoiser, const MemorySettings& settings);

  /// The same, with the frozen weights' products in 8 bits at that rate.
  StepTime with_8_bit_products(double flops) const;

  /// Of a step that has so many images of so many pixels, with their inputs'.
  double step(double images, double pixels) const;
  /// Of the run's mean step; or with all images at that resolution, if it is given.
  double mean_step(std::optional<int64_t> resolution = {}) const;

  /// Of the denoiser's work without backward, traced at `traced_pixels`, if there are `pixels`.
  double inference(const Load& traced, int64_t traced_pixels, int64_t pixels) const;
  /// Of the VAE's or the text encoders' work.
  double encoders(const Load& load) const;

 private:
  /// What becomes of a load at the traced size, if the image has that many times the pixels.
  Load grown(const Load& load, double growth) const;
  double arithmetic(const Load& load, double product_flops, double convolution_flops) const;
  double in_denoiser(const Load& load) const;
  /// The device's seconds together with the host's, for so many launches.
  double launched(double seconds, double launches, bool replayed) const;

  const Plan& plan_;
  MemorySettings settings_;
  Speeds speeds_;
  BlockBytes bytes_;
  double blocks_;
  double product_flops_;
  double text_length_ = 1;  ///< of the mean caption, over that of the traced one
};

}  // namespace gesso
