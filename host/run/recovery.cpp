#include "run/recovery.h"

#include <c10/util/ScopeExit.h>
#include <gesso/runtime/log_sinks.h>
#include <gesso/runtime/op_table.h>

#include "cache/encoding.h"
#include "checkpoint/resume.h"
#include "checkpoint/suspects.h"
#include "files/disk_space.h"
#include "plan/choice.h"
#include "plan/disk.h"
#include "report/fast_paths.h"
#include "report/plan_json.h"
#include "report/plan_text.h"
#include "run/trainer.h"
#include "util/errors.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

/// If the device runs out of memory, it tries once more, with the text encoders swapped.
void encode(Plan& plan, const OpenedModel& opened, World& world, const EncoderCache& encoded, int64_t step,
            Verify verify) {
  for (bool is_first = true;; is_first = false) {
    plan.execution.device.release_unused();
    try {
      fill_cache(plan.execution, world, opened, encoded, demand_after(plan, step), verify);
      encoded.take_fault();
      return;
    } catch (const std::exception& error) {
      if (ends_the_device(error) && !faulty_kernel().empty())
        throw RunFailure(message_of(error) + note_fatal_error(plan.config.output.dir, {.kernel = faulty_kernel()}));
      if (!is_first || !is_out_of_memory(error) || !world.failed_together()) throw;
    }
    plan.execution.swap_encoders = plan.config.memory.swap_encoders.value_or(true);
    if (world.leads()) {
      log::warn(concat("The device ran out of memory, so encoding is tried again",
                       plan.execution.swap_encoders ? " with block swap for the text encoders." : "."));
    }
  }
}

/// Why an attempt could not go on.
struct Setback {
  enum class Kind : uint8_t { out_of_memory, lacks_entries, damaged_entry };
  Kind kind;
  std::string message;
};

std::optional<Setback> setback_of(const World& world, const std::function<void()>& attempt) {
  using enum Setback::Kind;
  try {
    attempt();
    return std::nullopt;
  } catch (const NeedsLessMemory& error) {
    return Setback{out_of_memory, error.what()};
  } catch (const NeedsEncoding& error) {
    return Setback{error.repairs ? damaged_entry : lacks_entries, error.what()};
  } catch (const std::exception& error) {
    if (!is_out_of_memory(error) || !world.failed_together()) throw;
    return Setback{out_of_memory, first_line(error)};
  }
}

/// With nothing more to save, the run gets one last chance as it is.
void use_less_memory(Plan& plan, const OpenedModel& opened, const std::string& shortage, bool& had_last_chance) {
  plan.execution.device.release_unused();
  if (auto leaner = leaner_execution(plan, opened)) {
    std::tie(plan.execution, plan.forecast) = std::move(*leaner);
  } else if (std::exchange(had_last_chance, true)) {
    throw RunFailure(shortage +
                     "\nNo setting that is left to auto saves more. Free the device, lower the resolution, or set "
                     "memory.quantize.");
  }
}

void describe_run(RunFolder& folder, const Plan& plan, const Json& report) {
  folder.describe("config.toml", to_toml(initial_state(plan).settings), RunFolder::Former::kept);
  folder.describe("plan.json", to_text(report, 2) + "\n", RunFolder::Former::dropped);
}

}  // namespace

void train_with_recovery(Plan plan, const OpenedModel& opened, World& world, RunFolder* folder,
                         const Trackers& trackers, std::optional<Checkpoint> from, Catalog& catalog) {
  set_disk_patience(std::chrono::seconds(plan.config.output.disk_wait));
  const EncoderCache encoded(plan.config, plan.execution, opened, plan.forecast.work.shapes);
  world.on_leader([&] { report_cut_texts(plan.data, opened, encoded); });
  encode(plan, opened, world, encoded, steps_done(from), Verify::first_gibibyte);
  world.on_leader([&] {
    require_run_space(plan);  // again, since the cache may be on the same disk
    warn_of_filling_up(plan);
  });
  if (!world.leads()) log::set_voice(log::Voice::warnings, concat("On rank ", world.place().rank, ": "));

  bool has_begun = false;
  const auto summarise = c10::make_scope_exit([&] {
    if (const std::string text = fast_paths_text(); has_begun && !text.empty()) log::info(text);
  });
  const auto report = [&] { return plan_json(plan, opened, catalog, steps_done(from)); };
  const auto attempt = [&] {
    log::info(from ? "Continuing from " + from->folder().string() : "Loading the model");
    note_activity("loading the model");
    Trainer trainer(plan, opened, encoded, world, folder, trackers, from);
    world.on_leader([&] { describe_run(*folder, plan, report()); });
    const Trainer::Attempt which = std::exchange(has_begun, true) ? Trainer::Attempt::later : Trainer::Attempt::first;
    note_faster_strategies(plan);
    trainer.train(which);
  };

  bool had_last_chance = false;
  int64_t repaired_at = -1;
  try {
    while (const auto setback = setback_of(world, attempt)) {
      if (has_begun) from = Checkpoint::newest(plan.config.output.dir, world);
      if (setback->kind == Setback::Kind::out_of_memory) {
        use_less_memory(plan, opened, setback->message, had_last_chance);
        if (world.leads())
          log::warn(concat("The device ran out of memory, so the step is repeated with ",
                           memory_settings_text(report()), "."));
        continue;
      }
      const bool repairs = setback->kind == Setback::Kind::damaged_entry;
      if (repairs && std::exchange(repaired_at, steps_done(from)) == steps_done(from))
        throw RunFailure(setback->message + "\nThe cache failed again after it was repaired. Check that disk.");
      if (repairs && world.leads())
        log::warn("A cache entry is missing or damaged, so training pauses while it is made again.");
      encode(plan, opened, world, encoded, steps_done(from), repairs ? Verify::all : Verify::first_gibibyte);
    }
  } catch (const Error& error) {
    if (!has_begun) throw;
    throw RunFailure(error.what());
  }
}

}  // namespace gesso
