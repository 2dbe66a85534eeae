#include <gesso/log.h>

#include <iostream>

#include "cli/commands.h"
#include "files/atomic_write.h"
#include "hub/repository.h"
#include "trainables/trainables.h"

namespace gesso {

void init_command(const Arguments& arguments, Catalog& catalog) {
  const fs::path folder = resolve(fs::current_path(), arguments.folder);
  const fs::path file = folder / "gesso.toml";
  const fs::path data = resolve(fs::current_path(), arguments.data);
  if (fs::exists(file)) fail(file.string(), " already exists. Edit it, or name another folder.");
  if (!fs::is_directory(data)) fail(data.string(), " is not a folder. Give --data the folder of images.");
  const Config config = config_from(arguments, catalog, Need::model);
  const ModelInfo info = open_model(config).info();

  const std::string name = data.filename();
  const fs::path run = (is_within(folder, data) ? data.parent_path() : folder) / "runs" / name;
  // Paths below the config are relative, so that they can move together.
  const auto quoted = [&](const fs::path& path) {
    const fs::path relative = path.lexically_relative(folder);
    return to_text((*relative.begin() == ".." ? path : relative).string());
  };
  write_file(file, concat(R"(# `gesso plan` shows what this would do, and `gesso train` does it.
version = 1

[model]
path = )",
                          is_hub_id(config.model) ? to_text(config.model) : quoted(config.model), "  # ", info.name, R"(

[adapter]
name = )",
                          to_text(config.adapter.kind.name),
                          R"(  # `gesso plugins` lists the choices; "none" trains all weights
rank = 16
alpha = 16

[[data]]
path = )",
                          quoted(data), R"(  # images, each with a .txt caption
resolution = )",
                          info.resolution, R"(  # the side of a square of the buckets' area

[train]
steps = 1000  # or epochs
batch_size = 1

[optimizer]
name = )",
                          to_text(config.optimizer.name), R"(  # `gesso plugins` lists the choices
lr = 1e-4

[scheduler]
name = )",
                          to_text(config.scheduler.name), R"(

[sample]
prompts = []  # such as ["a photo of a cat"], drawn at every export

[output]
dir = )",
                          quoted(run), R"(
save_every = 250  # steps, or "1 epoch"
)"));
  std::cout << file.string() << '\n';
  log::info("Next: gesso train" +
            (folder == fs::current_path() ? "" : " " + (arguments.folder / "gesso.toml").string()));
}

}  // namespace gesso
