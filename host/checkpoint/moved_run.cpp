#include "checkpoint/moved_run.h"

#include "checkpoint/run_folder.h"
#include "files/text_file.h"

namespace gesso {
namespace {

bool is_there(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(path, unreadable);
}

/// Where the run last started, or nothing if its plan is lost.
fs::path former_place(const fs::path& folder) {
  try {
    return parse_json(read_text(folder / "plan.json", {.most_mebibytes = 256}), "plan.json").value("output", "");
  } catch (const std::exception&) {
    return {};
  }
}

void follow(Document& config, const std::string& key, const Json& value, const fs::path& former) {
  if (value.is_structured()) {
    for (const auto& [name, inner] : value.items())
      follow(config, key.empty() ? name : concat(key, ".", name), inner, former);
    return;
  }
  const fs::path old = value.is_string() ? value.get<std::string>() : "";
  if (!old.is_absolute() || is_there(old)) return;
  if (const fs::path moved = resolve(config.folder(), old.lexically_relative(former)); is_there(moved)) {
    config.set(key, toml_value(moved.string()), config.origin(key));
  } else if (key == "cache.dir") {
    config.unset(key);  // it was left behind, and its place may be another user's home
  }
}

}  // namespace

void follow_moved_run(Document& config) {
  const Json written = config.root();
  const Json output = written.value("output", Json());
  if (!output.contains("dir") || output["dir"] != "." || !RunFolder::exists(config.folder())) return;
  if (const fs::path former = former_place(config.folder()); former.is_absolute() && former != config.folder())
    follow(config, "", written, former);
}

}  // namespace gesso
