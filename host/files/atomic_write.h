#pragma once

#include <functional>

#include "files/descriptor.h"

/// Everything is written under a temporary name, synced, and then renamed, so it appears whole or not at all.
namespace gesso {

void make_folder(const fs::path& folder);

void write_file(const fs::path& file, const std::function<void(const Descriptor&)>& fill);
void write_file(const fs::path& file, std::string_view bytes);

/// `fill` gets the temporary folder, and must sync the files that it puts there.
void write_folder(const fs::path& folder, const std::function<void(const fs::path&)>& fill);

/// Whether this is one of those temporary names.
bool is_partial(const fs::path& path);

}  // namespace gesso
