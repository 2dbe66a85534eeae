#include "data/picture_codec.h"

#include <gesso/error.h>

#include "plugins/shared_library.h"

namespace gesso {

const PictureCodec& picture_codec() {
  static const PictureCodec* const codec = [] {
    const fs::path module = library_folder() / "pictures.so";
    try {
      return load_function<const PictureCodec*()>(module, "gesso_picture_codec")();
    } catch (const Error& error) {
      fail("Cannot load ", module.string(), ": ", error.what(), ". Install libvips.");
    }
  }();
  return *codec;
}

}  // namespace gesso
