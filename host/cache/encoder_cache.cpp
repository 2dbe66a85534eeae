#include "cache/encoder_cache.h"

#include <gesso/runtime/on_host.h>

#include "cache/encode_one.h"
#include "files/digest.h"
#include "trainables/trainables.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

/// Raise it with any change to the pixels that a file gives.
constexpr int preparation_version = 1;

}  // namespace

int64_t EncodedShapes::latent_bytes(Size other_bucket) const {
  return 2 * c10::multiply_integers(latents) * int64_t{sizeof(float)} * other_bucket.area() / bucket.area();
}

int64_t EncodedShapes::input_bytes(const InputImage& input) const {
  const Size size = input.framing.bucket;
  return input.as_pixels ? 3 * size.area() : latent_bytes(size) + (input.is_masked() ? size.area() : 0);
}

int64_t EncodedShapes::text_bytes(const std::map<std::string, double>& rows) const {
  double total = 0;
  for (const auto& [name, described] : text) {
    const auto& [shape, type] = described;
    if (type == at::kLong) continue;
    auto values = static_cast<double>(c10::multiply_integers(shape));
    for (const auto& [folder, own] : rows)
      values *= is_output_of(folder, name) ? own / static_cast<double>(shape[1]) : 1;
    total += values * static_cast<double>(at::elementSize(type));
  }
  return std::llround(total);
}

EncoderCache::EncoderCache(const Config& config, const Execution& execution, const OpenedModel& opened,
                           EncodedShapes shapes)
    : model_(opened.model()), cache_(config.cache_dir), shapes_(std::move(shapes)) {
  note_activity("reading the encoders' weights");
  const auto identity = [&](const Network& network) {
    return concat(config.family.name, ' ', network.spec.folder, ' ', cache_.identity(opened, network), ' ',
                  execution.device.get().type(), ' ', execution.encoder_type(), opened.info().encoding_revision);
  };
  image_encoder_ =
      concat(identity(opened.network(Role::picture_encoder)), ' ', execution.encode_tile, ' ', preparation_version);
  for (const TextEncoder* encoder : model_.text_encoders()) {
    if (is_trained(*encoder, config)) continue;
    for (const Network* network : opened.networks_of(*encoder)) text_encoders_[encoder] += identity(*network);
  }
}

std::string EncoderCache::key(const Image& image, const Framing& framing) const {
  return digest(concat(image_encoder_, ' ', image.digest, ' ', framing.bucket, ' ', framing.cut, ' ', framing.mirrored,
                       ' ', image.dataset->alpha_mask, ' ', image.mask_digest));
}

std::string EncoderCache::key(const InputImage& input) const {
  return digest(concat(image_encoder_, " input ", input.key()));
}

std::string EncoderCache::key(const TextEncoder& encoder, const Text& text, const Tokens& tokens) const {
  const std::string_view ids(reinterpret_cast<const char*>(tokens.ids.data()), tokens.ids.size() * sizeof(int64_t));
  return Digest().add(text_encoders_.at(&encoder)).add(ids).add(is_seen(text, encoder) ? text.images_key() : "").hex();
}

std::set<std::string> EncoderCache::keys(const Demand& demand) const {
  std::set<std::string> all;
  for (const auto& [image, framing] : demand.images) all.insert(key(*image, framing));
  for (const InputImage& input : demand.inputs) all.insert(key(input));
  for (const auto& [text, source] : demand.texts) {
    for (const auto& [encoder, identity] : text_encoders_) all.insert(key(*encoder, text, tokenize(*encoder, text)));
  }
  return all;
}

Tokens EncoderCache::tokenize(const TextEncoder& encoder, const Text& text) const {
  const std::scoped_lock lock(tokenizing_);
  note_progress();
  return tokenize_text(encoder, text);
}

TensorMap EncoderCache::read(const std::string& key) const {
  try {
    return cache_.read(key);
  } catch (const Error&) {
    faulted_ = true;
    throw;
  }
}

TensorMap EncoderCache::text(const Text& text) const {
  const OnHost host;
  TensorMap tensors;
  for (const TextEncoder* encoder : model_.text_encoders()) {
    const Tokens tokens = tokenize(*encoder, text);
    if (is_cached(*encoder)) {
      // An earlier release's entry may have an output that the encoder no longer gives.
      for (auto& [name, tensor] : with_rows_filled(*encoder, read(key(*encoder, text, tokens)))) {
        if (shapes_.text.contains(name)) tensors[name] = std::move(tensor);
      }
    } else {
      tensors[ids_name(*encoder)] = at::tensor(tokens.ids).unsqueeze(0);
    }
  }
  return tensors;
}

}  // namespace gesso
