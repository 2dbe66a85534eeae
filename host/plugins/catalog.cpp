#include "plugins/catalog.h"

#include <gesso/log.h>

#include <algorithm>
#include <set>

#include "plugins/loader.h"
#include "util/system.h"
#include "util/text.h"

namespace gesso {

Catalog::Catalog(const std::vector<fs::path>& files, const std::vector<fs::path>& folders, HostOptions host_options)
    : host_options_(host_options) {
  for (const fs::path& file : files) {
    if (!fs::exists(file)) fail("The plugin ", file.string(), " does not exist. Check that path.");
    add(file);
    if (!plugins_.back().note.fault.empty()) fail(plugins_.back().refusal());
  }
  for (Plugin& plugin : plugins_) {
    if (!load(plugin)) fail(plugin.refusal());
  }
  for (const fs::path& folder : folders) {
    if (!fs::is_directory(folder)) fail(folder.string(), " is not a folder. Check the path after --plugin-dir.");
    add_folder(folder);
  }
  for (const std::string& folder : split(variable("GESSO_PLUGIN_PATH"), ":")) add_folder(folder);
  add_folder(user_data_folder() / "plugins");
  add_folder(library_folder() / "plugins");
}

void Catalog::add(const fs::path& file) {
  const fs::path real = fs::weakly_canonical(fs::absolute(file));
  if (std::ranges::find(plugins_, real, &Plugin::file) != plugins_.end()) return;
  plugins_.push_back({.file = real, .note = read_plugin_note(real)});
}

void Catalog::add_folder(const fs::path& folder) {
  std::error_code absent;
  for (const fs::path& file : std::set<fs::path>(fs::directory_iterator(folder, absent), {})) {
    if (file.extension() == ".so") add(file);
  }
}

bool Catalog::load(Plugin& plugin) const {
  if (plugin.loaded || !plugin.note.fault.empty()) return plugin.loaded;
  try {
    plugin.components = load_components(plugin, host_options_);
    plugin.loaded = true;
  } catch (const std::exception& error) {
    plugin.note.fault = concat(error.what(), ". Rebuild it.");
  }
  return plugin.loaded;
}

Plugin* Catalog::provider(const std::string& component) {
  const auto first = std::ranges::find_if(
      plugins_, [&](const Plugin& plugin) { return std::ranges::count(plugin.note.components, component) > 0; });
  return first == plugins_.end() ? nullptr : &*first;
}

std::vector<std::string> Catalog::names(const std::string& kind) const {
  std::vector<std::string> found;
  for (const Plugin& plugin : plugins_) {
    for (const std::string& component : plugin.note.components) {
      const std::string name = component.substr(component.find(':') + 1);
      if (component.starts_with(kind + ":") && std::ranges::count(found, name) == 0) found.push_back(name);
    }
  }
  return found;
}

const Component& Catalog::get(const std::string& kind, const std::string& name) {
  const std::string component = kind + ":" + name;
  Plugin* plugin = provider(component);
  if (plugin == nullptr) {
    const auto guess = nearest(name, names(kind));
    fail("No ", kind, " plugin has \"", name, "\". ", guess ? "Did you mean \"" + *guess + "\"? " : "",
         "The choices are: ", join(names(kind)), ".", refusals(kind));
  }
  if (!load(*plugin)) fail(plugin->refusal());
  return *plugin->components.at(component);
}

std::vector<std::pair<std::string, const Component*>> Catalog::usable(const std::string& kind) {
  std::vector<std::pair<std::string, const Component*>> found;
  for (const std::string& name : names(kind)) {
    if (load(*provider(concat(kind, ":", name)))) found.emplace_back(name, &get(kind, name));
  }
  return found;
}

std::string Catalog::refusals(const std::string& kind) const {
  const auto of_kind = [&](const std::string& component) { return component.starts_with(kind + ":"); };
  std::string text;
  for (const Plugin& plugin : plugins_) {
    const auto& listed = plugin.note.components;
    if (!plugin.note.fault.empty() && (listed.empty() || std::ranges::any_of(listed, of_kind)))
      text += " " + plugin.refusal();
  }
  return text;
}

void Catalog::warn_about_unfit() const {
  for (const Plugin& plugin : plugins_) {
    if (!plugin.note.fault.empty()) log::warn(plugin.refusal());
  }
}

}  // namespace gesso
