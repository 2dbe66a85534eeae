#pragma once

#include <optional>

#include "data/listing.h"

/// kohya's rule for a train_data_dir, which is `data.subfolders = "numbered"`.
namespace gesso {

/// What Python's `int` makes of a folder's name up to its first underscore, if that is not negative.
std::optional<int64_t> kohya_repeats(const std::string& folder);

bool has_numbered_folders(const fs::path& folder);

/// Why kohya does not look at the file with this path within the dataset. Empty if it does.
std::string outside_numbered_folders(const std::string& name);

bool has_kohya_extension(const ListedFile& file);

/// As `list_files`, but each numbered folder is entered, even if it is a second way to one that is used.
std::vector<ListedFile> list_with_numbered_folders(const fs::path& folder, const fs::path& skipped,
                                                   std::vector<ExcludedFile>& excluded);

}  // namespace gesso
