#include "cache/encode_one.h"

#include <gesso/runtime/on_host.h>

#include "memory/tiles.h"
#include "memory/transfer.h"
#include "model/unpadded_text.h"

namespace gesso {

TensorMap encode_target(const Model& model, const Pixels& pixels, at::Device device, int64_t tile) {
  const Posterior posterior = encode_in_tiles(model, to_device(pixels.colours, device), tile);
  TensorMap tensors{{"mean", posterior.mean}, {"deviation", posterior.deviation}};
  if (pixels.mask.defined()) {
    tensors["mask"] = at::adaptive_avg_pool2d(to_device(pixels.mask, device).mean(1, true) / 2 + 0.5,
                                              posterior.mean.sizes().slice(2));
  }
  return tensors;
}

TensorMap encode_input(const Model& model, const InputImage& input, const Pixels& pixels, at::Device device,
                       int64_t tile) {
  TensorMap tensors = input.as_pixels ? TensorMap() : encode_target(model, {pixels.colours}, device, tile);
  const OnHost host;
  if (input.as_pixels) tensors["pixels"] = ((pixels.colours + 1) * 127.5).round().to(at::kByte);
  if (pixels.mask.defined()) tensors["mask"] = pixels.mask.to(at::kByte);
  return tensors;
}

std::vector<Extent> extents_of(const std::vector<Size>& sizes) {
  std::vector<Extent> all;
  std::ranges::transform(sizes, std::back_inserter(all), [](Size size) { return Extent{size.width, size.height}; });
  return all;
}

bool is_seen(const Text& text, const TextEncoder& encoder) {
  return !text.images.empty() && as_seeing(encoder) != nullptr;
}

Tokens tokenize_text(const TextEncoder& encoder, const Text& text) {
  if (!is_seen(text, encoder)) return encoder.tokenize(text.words);
  return as_seeing(encoder)->tokenize_with(text.words, extents_of(sizes_of(text.images)));
}

TensorMap encode_text(const TextEncoder& encoder, const Text& text, const Tokens& tokens, at::Device device) {
  Tensors pixels;
  for (size_t i = 0; i < text.images.size() && is_seen(text, encoder); ++i)
    pixels.push_back(to_device(read_pixels(text.images[i]).colours, device));
  return encode_texts(encoder, {tokens}, device, pixels)[0];
}

}  // namespace gesso
