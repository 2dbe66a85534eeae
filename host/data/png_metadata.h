#pragma once

#include "files/paths.h"
#include "util/json.h"

/// How a PNG was drawn, as JSON in its text chunk "gesso".
namespace gesso {

/// Adds that chunk, and the chunk "parameters", which Forge and Civitai show. That one is made from "prompt", "seed"
/// and the other settings of a sample, which `metadata` must have.
std::string with_metadata(std::string png, const Json& metadata);

/// It reads nothing past the first pixels. An empty object if the file has none, or is missing or damaged.
Json png_metadata(const fs::path& file);

}  // namespace gesso
