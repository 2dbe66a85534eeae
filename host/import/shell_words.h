#pragma once

#include <string>
#include <vector>

namespace gesso::import {

/// The commands of a script for sh, cmd or PowerShell, as their words. Variables that the script itself sets are filled
/// in. Nothing is run, and nothing is taken from the environment.
std::vector<std::vector<std::string>> split_commands(const std::string& text);

/// The words of all commands.
std::vector<std::string> split_words(const std::string& text);

}  // namespace gesso::import
