#pragma once

#include <string_view>

#include "files/paths.h"

/// Notices files that change, shrink or go away while the program uses them. Until `notice_changed_files`, these do
/// nothing, so a server sees each file as it is now.
namespace gesso {

/// From now on, a mapped file that can no longer be read gives zeros in place of SIGBUS. So nothing that was computed
/// from one may be used or stored before `require_intact_mappings` has passed.
void notice_changed_files();

/// Call it before a file is mapped, for `require_intact_mappings` to notice a write to it.
void watch_file(const fs::path& file);
/// The same, for one that is opened several times. It is an `Error` if it is not as it was the first time.
void watch_same_file(const fs::path& file);

/// An `Error` that names the file, if any mapping has failed, or a watched file was written to while it was mapped.
void require_intact_mappings();

/// Takes every mapped file out of the process's resident memory. The kernel maps a page's neighbours with it, so
/// releasing only the parts that were read lets that grow with the file.
void release_mappings();

/// For `MappedFile`.
void note_mapping(std::string_view bytes, const fs::path& file);
void forget_mapping(const char* start);

}  // namespace gesso
