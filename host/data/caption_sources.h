#pragma once

#include <optional>

#include "config/dataset.h"
#include "data/listing.h"
#include "files/text_file.h"

namespace gesso {

/// Whether it is a table of captions, by its name.
bool is_table(const Dataset& dataset, const ListedFile& file);
/// Whether it is a caption or a table of them, by its name.
bool holds_captions(const Dataset& dataset, const ListedFile& file);

constexpr size_t longest_caption = 32 << 10;

/// How a dataset's caption files are read, or its tables.
TextRules text_rules(const Dataset& dataset, bool of_table);

/// A caption's lines, trimmed and without the blank ones.
std::string tidy_caption(std::string_view text);

/// A file, or a row of a table, that gives an image its caption.
struct CaptionPlace {
  fs::path file;
  int64_t line = 0;  ///< 0 if it is not a table
  std::string text;  ///< as it is written there
};

struct FoundCaption {
  std::optional<std::string> text;  ///< tidied; nothing if there is none
  std::string fault;                ///< if it cannot be read
  std::vector<CaptionPlace> places;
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
