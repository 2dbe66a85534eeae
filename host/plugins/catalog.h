#pragma once

#include <gesso/component.h>

#include <array>
#include <map>
#include <memory>

#include "plugins/note.h"

namespace gesso {

/// The kinds of component. Each is the word that plugins' notes use.
namespace kind {
inline const std::string family = "family";
inline const std::string adapter = "adapter";
inline const std::string objective = "objective";
inline const std::string optimizer = "optimizer";
inline const std::string scheduler = "scheduler";
inline const std::string compile = "compile";
inline const std::array all{family, adapter, objective, optimizer, scheduler, compile};

/// The config table that holds the options of this kind.
inline std::string table_of(const std::string& kind) { return kind == family ? "model" : kind; }
}  // namespace kind

/// The `adapter.name` under which a run trains all weights.
inline const std::string no_adapter = "none";
/// The one for training nothing in the denoiser.
inline const std::string frozen_denoiser = "frozen";
inline bool names_no_adapter(const std::string& name) { return name == no_adapter || name == frozen_denoiser; }

/// The host's own options in a config table, whose names no component may take.
using HostOptions = const std::vector<Option>& (*)(const std::string& table);

struct Plugin {
  fs::path file;
  PluginNote note;
  bool loaded = false;
  std::map<std::string, std::unique_ptr<Component>> components;  ///< by kind:name, once loaded

  std::string refusal() const { return "Cannot load " + file.string() + ": " + note.fault; }
};

/// Every plugin on the search path, in order. A plugin is loaded when one of its components is first needed.
class Catalog {
 public:
  /// `files` and `folders` come before the usual places. An unfit plugin among `files` is an `Error`.
  Catalog(const std::vector<fs::path>& files, const std::vector<fs::path>& folders, HostOptions host_options);

  std::vector<Plugin>& plugins() { return plugins_; }

  /// The first plugin that lists a kind:name, or null.
  Plugin* provider(const std::string& component);

  std::vector<std::string> names(const std::string& kind) const;

  /// An `Error` if there is no such component or its plugin is unfit.
  const Component& get(const std::string& kind, const std::string& name);

  /// Those of a kind that can be loaded, in search order.
  std::vector<std::pair<std::string, const Component*>> usable(const std::string& kind);

  /// The refusals of the unfit plugins that have, or may have, a component of this kind, to add to a message.
  std::string refusals(const std::string& kind) const;

  void warn_about_unfit() const;

  /// Whether it is loaded now. If not, its note has the fault.
  bool load(Plugin& plugin) const;

 private:
  void add(const fs::path& file);
  void add_folder(const fs::path& folder);

  HostOptions host_options_;
  std::vector<Plugin> plugins_;
};

}  // namespace gesso
