#include "plan/starting_values.h"
#include "trainables/trainables.h"
#include "web/form.h"

namespace gesso::web {

Json Form::suggest(const Checked& checked) const {
  std::unique_lock lock(using_catalog_);
  const Config config = load_config(Document(checked.folder / "gesso.toml", checked.toml), catalog_, Need::model);
  const OpenedModel opened = open_model(config);
  lock.unlock();
  Json values = Json::object();
  for (const auto& [key, value, reason] : starting_values(config, opened))
    values[key] = {{"value", value}, {"reason", reason}};
  return values;
}

}  // namespace gesso::web
