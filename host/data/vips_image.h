#pragma once

#include <vips/vips.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "util/size.h"

/// Opening images, within the module pictures.so. A failure is an `Error` that gives only the reason.
namespace gesso {

using VipsPointer = std::unique_ptr<VipsImage, decltype(&g_object_unref)>;

[[noreturn]] void fail_with_reason();

/// Runs an operation that takes its output's address, and returns non-zero on failure.
template <class Operation>
VipsPointer produce(const Operation& operation) {
  VipsImage* output = nullptr;
  if (operation(&output) != 0 || output == nullptr) fail_with_reason();
  return {output, &g_object_unref};
}

/// Nothing if it is in none of `image_formats`.
std::optional<std::string_view> format_of(std::string_view bytes);

/// The size as a viewer shows it, from the header alone.
Size upright_size(std::string_view bytes);

/// The bytes must outlive it.
VipsPointer open_image(std::string_view bytes, const std::string& options = "access=sequential,fail_on=error");

/// The same pixels, with metadata that may be changed.
VipsPointer with_own_metadata(const VipsPointer& image);

/// The value of an opaque pixel's alpha.
double most_alpha(const VipsPointer& image);

}  // namespace gesso
