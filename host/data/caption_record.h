#pragma once

#include "data/caption_writes.h"

/// The file that records one change to a dataset's captions. It has them byte for byte, so a person can copy one out.
/// A field is a line with its name and its length, then its bytes, then a line end.
namespace gesso {

/// `what` describes the change.
std::string record_head(const std::string& what);
/// A file in `folder` is named from there, so that the dataset can be moved.
std::string record_entry(const FileChange& change, const fs::path& folder);

/// Empty if the record is damaged.
std::string read_record_head(const fs::path& record);
/// An `Error` if it is damaged. The files are named as in the record.
std::vector<FileChange> read_record_entries(const fs::path& record);

}  // namespace gesso
