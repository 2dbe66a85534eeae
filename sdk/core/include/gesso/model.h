#pragma once

#include <gesso/component.h>
#include <gesso/scope.h>
#include <gesso/tokenizer.h>

#include <functional>
#include <map>
#include <optional>
#include <string>

namespace gesso {

/// What the host must know about an opened model.
struct ModelInfo {
  std::string name;           ///< as people know it, such as "FLUX.1 dev"
  int64_t size_multiple = 8;  ///< image sides are multiples of this
  int64_t resolution = 1024;  ///< the side that it was made for

  std::string timesteps = "uniform";  ///< the default of `objective.timesteps`
  double training_guidance = 1;       ///< distilled guidance: the default of `objective.guidance`

  std::vector<std::string> samplers;  ///< the default first
  int64_t sampling_steps = 28;
  double sampling_guidance = 1;
  bool uses_negative_prompt = false;
  std::optional<std::string> default_negative_prompt;

  /// Names for lists of `adapter.targets` patterns. "default" is used when the config has none; without it, that is
  /// every linear layer in the blocks.
  std::map<std::string, std::vector<std::string>> target_presets;
  /// Empty tensors whose names say something about the model, for an exported single file.
  std::vector<std::string> single_file_markers;

  /// For the header of exported files. The host appends "/lora" to an adapter's modelspec.architecture.
  std::map<std::string, std::string> metadata;

  /// Part of the cache's keys. Change it whenever the same files and ids, or pixels, would be encoded differently.
  std::string encoding_revision;
};

/// One of a model's text encoders, which the model owns. The host caches each one's output on its own, or runs it in
/// every micro-batch.
class GESSO_API TextEncoder : public Extensible {
 public:
  /// The folder of the network that `encode` uses.
  virtual std::string folder() const = 0;
  /// Whether `adapter.text_encoders` trains it.
  virtual bool trainable() const = 0;
  /// The number of ids for each text. It must not need the tokenizer's files.
  virtual int64_t length() const = 0;
  /// Also called from a second thread, one call at a time.
  virtual Tokens tokenize(const std::string& text) const = 0;
  /// From ids [B, length] on the device to named tensors [B, ...], whose names no other encoder of the model uses.
  virtual TensorMap encode(const Tensor& ids) const = 0;
};

/// The VAE's distribution in the denoiser's scale: a latent is mean + deviation * a standard normal draw.
struct Posterior {
  Tensor mean, deviation;
};

/// One point of the noise process. The denoiser is given `time` and signal * latent + noise * draw, and should
/// answer target_signal * latent + target_noise * draw.
struct NoiseLevel {
  double time = 0;
  double signal = 1, noise = 0;
  double target_signal = 0, target_noise = 1;
};

/// All text encoders' tensors, and two from the host, in fp32: "guidance" [B], and "geometry" [B, 6], which is the
/// original height and width, the crop's top and left, and the final height and width.
using Conditioning = TensorMap;

/// One image to draw. Its tensors are on the device, with a batch of one.
struct SampleRequest {
  int64_t width = 0, height = 0;
  int64_t steps = 0;
  double guidance = 1;
  std::string sampler;
  Conditioning prompt;
  std::optional<Conditioning> negative;
  /// The next draw of the seeded generator, in fp32 on the device.
  std::function<Tensor(const Shape&)> noise;
  /// Call it after each step. It throws when the user stops the program.
  std::function<void()> step_done;
};

/// An opened model. It holds handles and no values, and each method may assume that the network which it needs is
/// loaded. All tensors may be meta tensors, so no method may read a value. Images and latents are fp32 both ways.
class GESSO_API Model : public Extensible {
 public:
  virtual ModelInfo info() const = 0;
  /// They live as long as the model.
  virtual std::vector<const TextEncoder*> text_encoders() const = 0;

  /// Pixels are [B, 3, height, width], from -1 to 1.
  virtual Posterior encode(const Tensor& pixels) const = 0;
  virtual Tensor decode(const Tensor& latents) const = 0;

  /// This and `shift` may run on a second thread during any other call. `position` runs from 0 (clean) to 1 (all
  /// noise).
  virtual NoiseLevel noise_level(double position) const = 0;
  /// What `objective.shift = "auto"` means for an image of this size. 1 is no shift.
  virtual double shift(int64_t width, int64_t height) const = 0;

  /// The denoiser. `time` is [B].
  virtual Tensor predict(const Tensor& noisy, const Tensor& time, const Conditioning& conditioning) const = 0;
  /// The latents of one image.
  virtual Tensor sample(const SampleRequest& request) const = 0;
};

}  // namespace gesso
