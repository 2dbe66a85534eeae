#pragma once

#include <span>

#include "data/manifest.h"

namespace gesso {

/// Warns of the files among `unread` that look like the captions of the `bare` images, which have none.
void warn_of_unread_captions(const Dataset& dataset, const std::vector<ListedFile>& bare,
                             const std::vector<ListedFile>& unread, bool any_was_read);

/// Warns of other trainers' markup that is dropped, or trained as text. `images` are one dataset's.
void warn_of_markup(std::span<const Image> images);

}  // namespace gesso
