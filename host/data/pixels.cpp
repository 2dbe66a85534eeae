#include "data/pixels.h"

#include <gesso/error.h>
#include <gesso/runtime/on_host.h>

#include "data/picture_codec.h"
#include "files/atomic_write.h"
#include "files/mapped_file.h"

namespace gesso {

Tensor read_pixels(const fs::path& file, Size size, Layer layer) {
  const MappedFile contents(file);
  std::vector<uint8_t> rgb;
  try {
    rgb = picture_codec().decode(contents.bytes(), size, layer);
  } catch (const Error& error) {
    fail(file.string(), ": ", error.what());
  }
  return at::from_blob(rgb.data(), {1, size.height, size.width, 3}, at::kByte).permute({0, 3, 1, 2}).contiguous() /
             127.5 -
         1;
}

void write_png(const fs::path& file, const Tensor& pixels) {
  const OnHost on_host;
  const Tensor host = pixels[0].cpu();
  if (!host.isfinite().all().item<bool>()) {
    fail("The picture for ", file.string(),
         " came out as NaN, so it was not written. Check the model's and the adapter's weights.");
  }
  const Tensor rgb = ((host / 2 + 0.5).clamp(0, 1) * 255).round().to(at::kByte).permute({1, 2, 0}).contiguous();
  write_file(file,
             picture_codec().encode_png(rgb.const_data_ptr<uint8_t>(), {.width = rgb.size(1), .height = rgb.size(0)}));
}

}  // namespace gesso
