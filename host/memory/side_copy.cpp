#include "memory/side_copy.h"

#include <c10/core/StreamGuard.h>
#include <gesso/error.h>
#include <gesso/log.h>

#include "memory/transfer.h"

namespace gesso {

SideCopy::SideCopy(std::optional<c10::Stream> stream, Tensors on_device, const std::function<void()>& copy)
    : stream_(stream), on_device_(std::move(on_device)) {
  if (stream_) {
    copied_.record(current_stream(stream_->device()));
    copied_.block(*stream_);
  }
  const c10::OptionalStreamGuard guard(stream_);
  copy();
  if (stream_) copied_.record(*stream_);
}

SideCopy::~SideCopy() {
  try {
    join();
  } catch (const std::exception& error) {
    log::warn("A copy between the device and RAM failed: " + first_line(error));
  }
}

Tensors SideCopy::join() {
  if (const auto stream = std::exchange(stream_, std::nullopt)) copied_.block(current_stream(stream->device()));
  return std::exchange(on_device_, {});
}

}  // namespace gesso
