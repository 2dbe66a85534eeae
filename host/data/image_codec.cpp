#include "data/image_codec.h"

#include <gesso/error.h>

#include "files/shared_library.h"

namespace gesso {

const ImageCodec& image_codec() {
  static const ImageCodec* const codec = [] {
    const fs::path module = library_folder() / "pictures.so";
    try {
      return load_function<const ImageCodec*()>(module, "gesso_picture_codec")();
    } catch (const Error& error) {
      fail("Cannot load ", module.string(), ": ", error.what(), ". Install libvips.");
    }
  }();
  return *codec;
}

}  // namespace gesso
