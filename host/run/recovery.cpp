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

class Run {
 public:
  Run(Plan& plan, const OpenedModel& opened, RunFolder* folder, const Trackers& trackers,
      std::optional<Checkpoint> from, Catalog& catalog)
      : plan_(plan),
        opened_(opened),
        world_(*plan.world),
        folder_(folder),
        trackers_(trackers),
        from_(std::move(from)),
        catalog_(catalog),
        encoded_(plan, opened) {}

  void to_the_end() {
    world_.on_leader([&] { report_cut_texts(plan_, opened_, encoded_); });
    fill(Verify::first_gibibyte);
    world_.on_leader([&] {
      require_run_space(plan_);  // again, since the cache may be on the same disk
      warn_of_filling_up(plan_);
    });
    if (!world_.leads()) log::set_voice(log::Voice::warnings, concat("On rank ", world_.place().rank, ": "));
    const auto at_any_end = c10::make_scope_exit([&] { summarise(); });
    for (bool done = false; !done;) {
      try {
        done = attempt();
      } catch (const Error& error) {
        if (!has_begun_) throw;
        throw RunFailure(error.what());
      }
    }
  }

 private:
  void summarise() const {
    if (const std::string text = fast_paths_text(); has_begun_ && !text.empty()) log::info(text);
  }

  void fill(Verify verify, bool may_repeat = true) {
    plan_.device.release_unused();
    try {
      fill_cache(plan_, opened_, encoded_, demand_after(plan_, steps_done(from_)), verify);
    } catch (const std::exception& error) {
      if (ends_the_device(error) && !faulty_kernel().empty())
        throw RunFailure(message_of(error) + note_fatal_error(plan_.config.output.dir, {.kernel = faulty_kernel()}));
      if (!may_repeat || !is_out_of_memory(error) || !world_.failed_together()) throw;
      plan_.swap_encoders = plan_.config.memory.swap_encoders.value_or(true);
      if (world_.leads()) {
        log::warn(concat("The device ran out of memory, so encoding is tried again",
                         plan_.swap_encoders ? " with the text encoders streamed." : "."));
      }
      return fill(verify, false);
    }
    encoded_.take_fault();
  }

  /// Returns whether the run has ended.
  bool attempt() {
    std::string shortage;
    std::optional<NeedsEncoding> lack;
    try {
      train();
      return true;
    } catch (const NeedsLessMemory& error) {
      shortage = error.what();
    } catch (const NeedsEncoding& error) {
      lack = error;
    } catch (const std::exception& error) {
      if (!is_out_of_memory(error) || !world_.failed_together()) throw;
      shortage = first_line(error);
    }
    if (has_begun_) from_ = Checkpoint::newest(plan_.config.output.dir, world_);
    lack ? encode_more(*lack) : tighten_plan(shortage);
    return false;
  }

  void train() {
    log::info(from_ ? "Continuing from " + from_->folder().string() : "Loading the model");
    note_activity("loading the model");
    Trainer trainer(plan_, opened_, encoded_, folder_, trackers_, from_);
    world_.on_leader([&] {
      folder_->describe("config.toml", to_toml(initial_state(plan_).settings), RunFolder::Former::kept);
      folder_->describe("plan.json", to_text(plan_json(plan_, opened_, catalog_, steps_done(from_)), 2) + "\n",
                        RunFolder::Former::dropped);
    });
    has_begun_ = true;
    note_faster_strategies(plan_);
    trainer.run();
  }

  void encode_more(const NeedsEncoding& lack) {
    if (lack.repairs && std::exchange(repaired_at_, steps_done(from_)) == steps_done(from_))
      throw RunFailure(concat(lack.what(), "\nThe cache failed again after it was repaired. Check that disk."));
    if (lack.repairs && world_.leads())
      log::warn("A cache entry is missing or damaged, so training pauses while it is made again.");
    fill(lack.repairs ? Verify::all : Verify::first_gibibyte);
  }

  void tighten_plan(const std::string& shortage) {
    plan_.device.release_unused();
    if (!tighten(plan_, opened_) && std::exchange(had_last_chance_, true)) {
      throw RunFailure(shortage +
                       "\nNo setting that is left to auto saves more. Free the device, lower the resolution, or set "
                       "memory.quantize.");
    }
    if (world_.leads()) {
      log::warn(concat("The device ran out of memory, so the update is repeated with ",
                       memory_settings_text(plan_json(plan_, opened_, catalog_, 0)), "."));
    }
  }

  Plan& plan_;
  const OpenedModel& opened_;
  World& world_;
  RunFolder* folder_;
  const Trackers& trackers_;
  std::optional<Checkpoint> from_;
  Catalog& catalog_;
  EncoderCache encoded_;
  bool has_begun_ = false, had_last_chance_ = false;
  int64_t repaired_at_ = -1;
};

}  // namespace

void run_plan(Plan& plan, const OpenedModel& opened, RunFolder* folder, const Trackers& trackers,
              std::optional<Checkpoint> from, Catalog& catalog) {
  set_disk_patience(std::chrono::seconds(plan.config.output.disk_wait));
  Run(plan, opened, folder, trackers, std::move(from), catalog).to_the_end();
}

}  // namespace gesso
