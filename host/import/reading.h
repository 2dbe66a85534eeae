#pragma once

#include "files/paths.h"
#include "util/json.h"

/// Files and values as other trainers and their users write them. Nothing here is ever run.
namespace gesso::import {

/// JSON, TOML or YAML, by its contents. The TOML may have been pasted from a log, with its time stamps and wrapped
/// lines.
Json parse_settings(const std::string& text, const std::string& name);
Json read_settings(const fs::path& file);

/// Whether it starts as JSON or TOML does, or is the YAML of a trainer.
bool looks_like_settings(const std::string& text);

/// From `--name value ...` and `--name=value`. A name alone is true, and several values are a list.
Json parse_flags(const std::vector<std::string>& words);

/// From "name=value" texts, in a list or as one text with spaces between.
Json parse_assignments(const Json& list);

/// With forward slashes and without quotes. Under WSL2, C:\x is /mnt/c/x.
std::string portable_path(std::string written);

/// Whether it names a drive or a share.
bool is_windows_path(const std::string& path);

}  // namespace gesso::import
