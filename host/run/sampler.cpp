#include "run/sampler.h"

#include <gesso/log.h>

#include "cache/encode_one.h"
#include "memory/quantized_file.h"
#include "memory/tiles.h"
#include "model/unpadded_text.h"
#include "plan/conflicts.h"
#include "util/text.h"

namespace gesso {
namespace {

/// Such networks are held together.
bool denoises(const Network& network) {
  return network.spec.role == Role::denoiser || network.spec.role == Role::side_network;
}

}  // namespace

Sampler::Sampler(const Config& config)
    : config_(config),
      device_(config.train.device),
      platform_(device_.platform(device_.compute_type(config.train.precision), config.cache_dir)),
      strategy_(usable_strategies(config, platform_)[0]),
      budget_(config.memory.budget ? config.memory.budget : device_.usable_bytes()),
      kernels_(start()),
      traits_(strategy_.component->traits(platform_, strategy_.options)) {}

ActiveKernels Sampler::start() const {
  device_.activate(budget_);
  return start_kernels(platform_, strategy_);
}

Placement Sampler::placement_of(const OpenedModel& opened, const Network& network) const {
  const at::ScalarType type = denoises(network) ? platform_.type : type_for_encoders(platform_.type);
  int64_t bytes = 0;
  for (const auto& other : opened.networks()) {
    if (other.get() != &network && !(denoises(*other) && denoises(network))) continue;
    for (const auto& weight : other->weights) bytes += frozen_bytes(*weight, type);
  }
  const std::string& format = traits_.frozen_format.empty() ? config_.memory.quantize : traits_.frozen_format;
  return {.compute = at::device(platform_.device).dtype(type),
          .format = network.spec.role != Role::denoiser || format == "auto" ? Format::plain : format_named(format),
          .cache_folder = config_.cache_dir,
          .swapped = bytes > *budget_ / 4 * 3 ? all_blocks : 0,
          .channels_last = traits_.channels_last};
}

void Sampler::encode_images(const OpenedModel& opened, const std::vector<SampleJob>& jobs,
                            EncodedPrompts& encoded) const {
  Network& encoder = opened.network(Role::picture_encoder);
  std::optional<Loaded> loaded;
  for (const SampleJob& job : jobs) {
    for (const InputImage& image : job.images) {
      if (encoded.images.contains(image.key())) continue;
      if (!loaded) loaded.emplace(opened, encoder, placement_of(opened, encoder));
      encoded.images[image.key()] = encode_input(opened.model(), image, read_pixels(image), platform_.device,
                                                 config_.memory.vae_tile.value_or(0));
    }
  }
}

void Sampler::encode(const OpenedModel& opened, const std::vector<SampleJob>& jobs, EncodedPrompts& encoded) const {
  encode_images(opened, jobs, encoded);
  EncodedPrompts missing;
  for (const SampleJob& job : jobs) {
    for (const std::string& words : {job.text, job.negative.value_or(job.text)}) {
      if (const Text text{words, job.images}; !encoded.texts.contains(text)) missing.texts.try_emplace(text);
    }
  }
  if (missing.texts.empty()) return;
  for (const TextEncoder* encoder : opened.model().text_encoders()) {
    const auto is_cut = [&](const auto& entry) { return tokenize_text(*encoder, entry.first).cut; };
    if (std::ranges::any_of(missing.texts, is_cut))
      log::warn(concat(encoder->folder(), " reads only the first ", encoder->length(), " tokens of the prompt."));
    const auto loaded = load(opened, *encoder);
    encode_again(*encoder, missing);
  }
  encoded.texts.merge(missing.texts);
}

std::list<Loaded> Sampler::load(const OpenedModel& opened, const TextEncoder& encoder) const {
  return load_encoder(opened, encoder, placement_of(opened, opened.network(encoder)));
}

void Sampler::encode_again(const TextEncoder& encoder, EncodedPrompts& encoded) const {
  for (auto& [text, tensors] : encoded.texts) {
    const Tokens tokens = tokenize_text(encoder, text);
    for (const auto& [name, tensor] : with_rows_filled(encoder, encode_text(encoder, text, tokens, platform_.device)))
      tensors[name] = tensor;
  }
}

std::list<Loaded> Sampler::load_denoiser(const OpenedModel& opened) const {
  std::list<Loaded> loaded;
  for (Network* network : {&opened.network(Role::denoiser), opened.side_network()}) {
    if (network != nullptr) loaded.emplace_back(opened, *network, placement_of(opened, *network));
  }
  return loaded;
}

Tensor Sampler::denoise(const OpenedModel& opened, const SampleJob& job, const EncodedPrompts& encoded,
                        Progress& progress) const {
  return sample_latents(opened.model(), job, encoded, platform_.device, [&] { progress.advance(); });
}

Loaded Sampler::load_decoder(const OpenedModel& opened) const {
  device_.release_unused();
  Network& decoder = opened.network(Role::picture_decoder);
  return {opened, decoder, placement_of(opened, decoder)};
}

Tensor Sampler::decode(const OpenedModel& opened, const Tensor& latents, const SampleJob& job) const {
  try {
    return decode_in_tiles(opened.model(), latents, job.size.width, config_.memory.vae_tile.value_or(0));
  } catch (const std::exception& error) {
    if (!is_out_of_memory(error)) throw;
    return decode_in_tiles(opened.model(), latents, job.size.width, job.size.width / 4);
  }
}

void require_png_name(const fs::path& out) {
  if (ascii_lowercase(out.extension()) != ".png" || fs::is_directory(out))
    fail("--out is ", out.string(), ", but should be a file that ends in .png.");
}

}  // namespace gesso
