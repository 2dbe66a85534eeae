// A scheduler that leaves a file behind as soon as any of its code runs.

#include <gesso/plugin.h>
#include <gesso/scheduler.h>

#include <cstdlib>
#include <fstream>

namespace {

using namespace gesso;

__attribute__((constructor)) void leave_trace() {
  if (const char* file = std::getenv("WITNESS_FILE")) std::ofstream(file) << "loaded\n";
}

class Witness final : public Scheduler {
 public:
  std::string summary() const override { return "A share of the rate"; }

  std::vector<Option> options() const override {
    const char* other = std::getenv("WITNESS_OPTION");
    return {{.name = other != nullptr ? other : "share",
             .type = OptionType::number,
             .fallback = 0.5,
             .help = "The share",
             .min = 0,
             .max = 1}};
  }

  double rate(const Schedule& schedule, const Options& options) const override {
    return schedule.peak * options.get<double>("share");
  }
};

}  // namespace

GESSO_PLUGIN("witness", "3.1.4", "scheduler:witness scheduler:cosine") {
  registry.add("witness", std::make_unique<Witness>());
  registry.add("cosine", std::make_unique<Witness>());
}
