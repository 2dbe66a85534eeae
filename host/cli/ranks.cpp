#include "cli/ranks.h"

#include <gesso/runtime/log_sinks.h>

#include "checkpoint/run_status.h"
#include "doctor/doctor.h"
#include "files/changes.h"
#include "hub/wandb.h"
#include "memory/device.h"
#include "parallel/launcher.h"
#include "util/signals.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

[[noreturn]] void launch(const Arguments& arguments, const Config& config, Catalog& catalog) {
  const Place& place = config.distributed.place;
  Device(config.train.device,
         {.rank = place.ranks - 1, .ranks = place.ranks, .local_rank = place.ranks - 1, .local_ranks = place.ranks})
      .require_present();
  const Outcome outcome = launch_ranks(place.ranks, arguments.words);
  // A message means that a rank was killed, and so rank 0 has had no time to report.
  if (!outcome.message.empty() && arguments.command == "train") {
    const Trackers trackers = trackers_for(config, catalog);
    if (!arguments.fresh && read_status(config.output.dir).value("state", "") == "running" &&
        !is_marked_alive(config.output.dir / "train.log")) {
      log::also_to_file(config.output.dir / "train.log");
      trackers.open(0, {});
    }
  }
  exit_with(outcome);
}

void require_own_gpus(const Config& config, World& world) {
  std::string own;
  world.together([&] { own = Device(config.train.device, world.place()).doubtful_uuid(); });
  const std::vector<std::string> all = world.all().exchange(own);
  for (auto one = all.begin(); one != all.end(); ++one) {
    const auto other = one->empty() ? all.end() : std::find(one + 1, all.end(), *one);
    if (other == all.end()) continue;
    fail("Ranks ", one - all.begin(), " and ", other - all.begin(), " have the same GPU. Ask for a GPU for each rank, ",
         "as in srun --ntasks-per-node 8 --gpus-per-node 8.");
  }
}

void require_equal_groups(const Config& config, const World& world) {
  const auto [least, most] = std::ranges::minmax(world.all().exchange(Shape{config.distributed.shard_ranks}));
  if (least == most || config.distributed.strategy == "ddp") return;
  fail("distributed.shard_ranks gives groups of ", least, " on one rank and of ", most, " on another. \"machine\" ",
       "needs as many ranks on each machine, and LOCAL_WORLD_SIZE outside srun. Choose a number, or \"all\".");
}

}  // namespace

Trackers trackers_for(const Config& config, Catalog& catalog) {
  std::vector<fs::path> folders{config.output.dir, config.cache_dir};
  for (const Dataset& dataset : config.data) folders.push_back(dataset.path);
  Trackers trackers(config.output.dir, config.output.name, [folders, plugins = doctor::plugins(catalog)] {
    return doctor::text({doctor::libraries(), doctor::gpus(), plugins, doctor::machine(folders)}) +
           "`gesso doctor` also tries the kernels.\n";
  });
  if (!config.wandb_project.empty() && wandb::obstacle(config.wandb_project).empty())
    trackers.report_to_wandb(config.wandb_project, config.settings);
  return trackers;
}

void on_all_ranks(const Arguments& arguments, Catalog& catalog, const RankWork& work) {
  catch_stop_signals();
  notice_changed_files();
  // Gesso's own launcher has already said what there is to say about the config.
  const auto meeting = meeting_from_environment();
  if (meeting && (meeting->listening || meeting->place.rank > 0)) log::set_voice(log::Voice::errors);
  const Config config = config_from(arguments, catalog, Need::training);
  if (!meeting && config.distributed.place.ranks > 1) launch(arguments, config, catalog);
  if (config.distributed.place.rank == 0) log::set_voice(log::Voice::all);

  const Watchdog watchdog;
  if (!meeting) return work(config, std::make_shared<World>(Place()));
  note_activity("waiting for the other ranks");
  World::run(*meeting, std::chrono::seconds(config.distributed.timeout), [&](const std::shared_ptr<World>& world) {
    note_activity("planning");
    require_own_gpus(config, *world);
    require_equal_groups(config, *world);
    work(config, world);
  });
}

}  // namespace gesso
