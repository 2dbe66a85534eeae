#pragma once

#include <optional>

#include "config/dataset.h"
#include "data/listing.h"

namespace gesso {

/// Whether it is a caption or a table of them, by its name.
bool holds_captions(const Dataset& dataset, const ListedFile& file);

constexpr size_t longest_caption = 32 << 10;

struct FoundCaption {
  std::optional<std::string> text;  ///< its lines, trimmed and without the blank ones; nothing if there is none
  std::string fault;                ///< if it cannot be read
};

struct FoundCaptions {
  std::vector<FoundCaption> by_image;
  std::vector<ExcludedFile> unused;
  std::vector<ListedFile> unread;     ///< the captions among those, and the tables if nothing is used
  std::vector<std::string> problems;  ///< of the tables
};

/// Pairs each image with its caption among `files`, or with its rows in a table. A name that nothing matches exactly
/// may still match but for case, outer spaces and Unicode form, as on Windows or macOS.
FoundCaptions find_captions(const Dataset& dataset, const std::vector<ListedFile>& images,
                            const std::vector<ListedFile>& files);

}  // namespace gesso
