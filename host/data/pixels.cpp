#include "data/pixels.h"

#include <fcntl.h>
#include <gesso/error.h>
#include <gesso/runtime/on_host.h>
#include <unistd.h>

#include "data/image_codec.h"
#include "data/masks.h"
#include "data/png_metadata.h"
#include "files/atomic_write.h"
#include "files/descriptor.h"
#include "files/digest.h"
#include "util/random.h"

namespace gesso {
namespace {

/// A mapping could change after its digest is checked, and kills the process if the file is then cut short. A read that
/// fails gives fewer bytes, and so another digest.
std::string copy_of(const fs::path& file) {
  const Descriptor input(file, O_RDONLY | O_NONBLOCK);
  std::string bytes(std::max<off_t>(0, fs::is_regular_file(file) ? lseek(input.number(), 0, SEEK_END) : 0), '\0');
  size_t done = 0;
  for (ssize_t count = 1; count > 0 && done < bytes.size(); done += std::max<ssize_t>(count, 0))
    count = pread(input.number(), &bytes[done], bytes.size() - done, static_cast<off_t>(done));
  bytes.resize(done);
  return bytes;
}

Tensor read_layer(const fs::path& file, const std::string& expected_digest, const Framing& framing, Layer layer) {
  const std::string contents = copy_of(file);
  std::vector<uint8_t> rgb;
  try {
    if (!expected_digest.starts_with(digest(contents)))
      fail("it has changed since this run began. Run the command again");
    rgb = image_codec().decode(contents, framing, layer);
  } catch (const Error& error) {
    fail(file.string(), ": ", error.what(), ".");
  }
  const Tensor rows = at::from_blob(rgb.data(), {1, framing.bucket.height, framing.bucket.width, 3}, at::kByte);
  return rows.permute({0, 3, 1, 2}).contiguous() / 127.5 - 1;
}

/// A rectangle or an ellipse inside the image, as in diffusers' script. A tenth cover all of it, as in OneTrainer, so
/// that the model still draws without anything around.
Tensor random_mask(Size size, int64_t seed) {
  Random random(seed, Purpose::inpainting_mask, 0);
  if (random.uniform() < 0.1) return at::ones({1, 1, size.height, size.width}, at::kBool);
  const auto distances = [&](int64_t side) {  // from the centre, in radii
    const double radius = std::lerp(0.1, 0.5, random.uniform());
    const double centre = std::lerp(radius, 1 - radius, random.uniform());
    return ((at::arange(side) + 0.5) / side - centre).abs() / radius;
  };
  const Tensor across = distances(size.width);
  const Tensor down = distances(size.height).view({1, 1, -1, 1});
  return (random.uniform() < 0.5 ? at::maximum(across, down) : at::hypot(across, down)).le(1);
}

}  // namespace

Pixels read_pixels(const InputImage& input) {
  const OnHost host;
  const Tensor colours =
      read_layer(input.path, input.digest, input.framing, input.opaque ? Layer::colour : Layer::on_white);
  if (!input.is_masked()) return {colours};
  const Tensor mask = input.mask_seed
                          ? random_mask(input.framing.bucket, *input.mask_seed)
                          : read_layer(input.mask, input.mask_digest, input.framing, Layer::mask).narrow(1, 0, 1).ge(0);
  return {colours.masked_fill(mask, 0), mask};
}

Pixels read_pixels(const Image& image, const Framing& framing) {
  const OnHost host;
  const bool own_mask = image.dataset->alpha_mask;
  Pixels pixels{.colours = read_layer(image.path, image.digest, framing, own_mask ? Layer::colour : Layer::on_white)};
  if (own_mask) pixels.mask = read_layer(image.path, image.digest, framing, Layer::alpha);
  if (!image.mask.empty()) {
    pixels.mask = read_layer(image.mask, image.mask_digest, framing,
                             image.mask_digest.ends_with(repainted_mark) ? Layer::mask : Layer::on_white);
  }
  return pixels;
}

Tensor rgb_of(const Tensor& pixels) {
  const OnHost on_host;
  const Tensor host = pixels[0].cpu();
  if (!host.isfinite().all().item<bool>()) return {};
  return ((host / 2 + 0.5).clamp(0, 1) * 255).round().to(at::kByte).permute({1, 2, 0}).contiguous();
}

void write_png(const fs::path& file, const Tensor& pixels, const Json& metadata) {
  const Tensor rgb = rgb_of(pixels);
  if (!rgb.defined()) {
    fail("The image for ", file.string(),
         " came out as NaN, so it was not written. Check the model's and the adapter's weights.");
  }
  const std::string png =
      image_codec().encode_png(rgb.const_data_ptr<uint8_t>(), {.width = rgb.size(1), .height = rgb.size(0)});
  write_file(file, metadata.is_null() ? png : with_metadata(png, metadata));
}

}  // namespace gesso
