#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "files/paths.h"

namespace gesso {

/// The command line, parsed and not yet checked.
struct Arguments {
  /// A change to the config: `--set`, `--unset`, or a flag that stands for a key.
  struct Change {
    std::string origin, key;
    std::optional<std::string> value;  ///< empty to unset
  };

  std::vector<std::string> words;  ///< as they were given
  std::string command;
  fs::path config;  ///< empty where only --model is given
  std::vector<Change> changes;
  std::vector<fs::path> plugins, plugin_folders;
  bool json = false;

  fs::path folder = ".", model, data;  // init

  bool fresh = false;  // train
  fs::path from;

  bool prune = false;  // cache

  std::string prompt;  // sample
  fs::path out, side_network;
  std::vector<std::string> adapters, embeddings;  ///< an adapter may end in :STRENGTH
  std::optional<double> strength;

  fs::path input;  // import, with `out`; check-plugin

  std::string gpu;  // plan

  std::vector<fs::path> runs;   // export, grid and compare
  std::optional<int64_t> step;  // export
  std::string dtype;            // export, adapter; empty for the default

  std::vector<double> strengths;  // grid, with `out`
  std::vector<std::string> prompts;

  std::vector<std::string> varied;  // sweep: each is KEY=A,B

  std::string action, form;  // adapter, with `adapters`, `model` and `out`
  std::optional<int64_t> rank;

  std::string endpoint, vision_model;  // caption, with `folder` and `prompt`
  std::optional<std::string> replace, replacement;
  bool undo = false;

  std::string word;  // settings

  int port = 7878;  // serve
  std::string host = "127.0.0.1";
  std::vector<std::string> roots, allowed_hosts;

  /// What --device names, for the commands that have no config.
  std::string device() const;
};

/// Gives nothing once it has answered --help or --version.
std::optional<Arguments> parse_arguments(int count, const char* const* words);

/// The long ones.
std::map<std::string, std::vector<std::string>> flags_by_command();

}  // namespace gesso
