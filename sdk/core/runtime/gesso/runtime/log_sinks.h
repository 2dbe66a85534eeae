#pragma once

#include <gesso/log.h>

#include <filesystem>

namespace gesso::log {

/// Appends the lines so far, and all later ones, to a file.
GESSO_API void also_to_file(const std::filesystem::path& file);

GESSO_API void error(std::string_view line);

/// A line for the file alone.
GESSO_API void record(std::string_view line);

/// Whether standard error is a terminal that can redraw a line.
GESSO_API bool interactive();

/// Draws a line that stays below the others and replaces the last such line. An empty one removes it.
GESSO_API void status(std::string_view line);

}  // namespace gesso::log
