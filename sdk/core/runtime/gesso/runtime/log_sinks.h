#pragma once

#include <gesso/log.h>

#include <filesystem>

namespace gesso::log {

/// Appends the lines so far, and all later ones, to a file.
GESSO_API void also_to_file(const std::filesystem::path& file);

GESSO_API void error(std::string_view line);

/// Which lines go to standard error. The file gets all.
enum class Voice : uint8_t { all, warnings, errors };

/// `speaker` starts each warning. With many ranks, only one should say what all of them know.
GESSO_API void set_voice(Voice voice, std::string_view speaker = "");

/// A line for the file alone.
GESSO_API void record(std::string_view line);

/// Whether standard error is a terminal that can redraw a line.
GESSO_API bool interactive();

/// Draws a line that stays below the others and replaces the last such line. An empty one removes it.
GESSO_API void status(std::string_view line);

}  // namespace gesso::log
