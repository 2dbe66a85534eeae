#include <gesso/log.h>

#include "checkpoint/moved_run.h"
#include "cli/commands.h"

namespace gesso {

Config config_from(const Arguments& arguments, Catalog& catalog, Need need) {
  Document document = arguments.config.empty() ? Document() : Document(arguments.config);
  if (!arguments.config.empty()) follow_moved_run(document);
  return config_from(std::move(document), arguments, catalog, need);
}

Config config_from(Document document, const Arguments& arguments, Catalog& catalog, Need need) {
  if (!arguments.model.empty()) document.set("model.path", to_text(arguments.model.string()), "--model");

  // One way of stating a thing, given on the command line, replaces the file's other way.
  const std::vector<std::pair<std::string, std::string>> alternatives{
      {"train.steps", "train.epochs"},
      {"train.accumulation", "train.global_batch"},
      {"scheduler.warmup_steps", "scheduler.warmup_share"}};
  for (const auto& change : arguments.changes) {
    for (const auto& [one, other] : alternatives) {
      if (change.value && (change.key == one || change.key == other)) document.unset(change.key == one ? other : one);
    }
  }
  for (const auto& change : arguments.changes) {
    if (change.value) {
      document.set(change.key, *change.value, change.origin);
    } else if (!document.unset(change.key)) {
      log::warn("--unset " + change.key + " changes nothing, because the config does not set that key.");
    }
  }
  Config config = load_config(document, catalog, need);
  config.train.card = arguments.gpu;
  catalog.warn_about_unfit();
  return config;
}

}  // namespace gesso
