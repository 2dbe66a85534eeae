#include "config/check.h"
#include "config/components.h"
#include "conformance/checks.h"
#include "conformance/gradients.h"
#include "conformance/rehearsal.h"

namespace gesso::conformance {
namespace {

void require_pure_draws(const Config& config) {
  const OpenedModel opened = open_model(config);
  const Chosen<Objective>& objective = config.objective.kind;
  for (const double position : {1e-6, 0.1, 0.5, 0.9, 1 - 1e-6}) {
    const auto draw = [&] { return objective.component->draw(opened.model(), position, 7, objective.options); };
    const std::map<std::string, double> first = draw();
    for (const auto& [name, value] : first) {
      if (!std::isfinite(value)) fail("At the position ", position, ", ", name, " is ", value, ".");
    }
    if (draw() != first) fail("At the position ", position, ", a second draw differs from the first.");
  }
}

}  // namespace

void check_objective(Suite& suite, const std::string& name) {
  const auto& objective = dynamic_cast<const Objective&>(suite.catalog().get(kind::objective, name));
  Json settings{{"objective.name", name}};
  Options options = default_options(objective, "objective");
  for (const auto& [key, value] : objective.for_checks()) {
    options.set(key, value);
    settings["objective." + key] = to_json(value);
  }
  if (objective.traits(options).takes_pairs) settings["data.0.rejected"] = "rejected";
  const auto checks = [&](Miniature& miniature) {
    suite.check("its draws are finite, and a pure function", [&] { require_pure_draws(miniature.config(settings)); });
    if (check_gradients(suite, miniature, settings, "its")) check_two_ranks(suite, miniature, settings);
  };
  on_any_miniature(suite, checks, [&](Miniature& miniature) {
    const Config config = miniature.config(settings);
    return objective.obstacle(open_model(config).model(), config.objective.kind.options).empty();
  });
}

}  // namespace gesso::conformance
