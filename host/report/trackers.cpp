#include "report/trackers.h"

#include <fcntl.h>
#include <gesso/log.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "checkpoint/run_status.h"
#include "files/atomic_write.h"
#include "files/disk_space.h"
#include "files/mapped_file.h"
#include "report/tensorboard.h"
#include "report/wandb_reporter.h"
#include "report/webhook.h"
#include "util/outcome.h"
#include "util/progress.h"
#include "util/system.h"
#include "util/text.h"

namespace gesso {
namespace {

constexpr double seconds_between_progress = 60;
constexpr size_t longest_text = 1500;  // Discord refuses more than 2000

void attempt(const char* what, const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    log::warn(concat(what, " was not written. ", error.what()));
  }
}

void watch_for_stop(const fs::path& folder) {
  while (!take_request(folder, "stop")) std::this_thread::sleep_for(std::chrono::milliseconds(200));
  kill(getpid(), SIGTERM);
}

}  // namespace

struct Trackers::State {
  fs::path folder;
  std::string name;
  std::function<std::string()> diagnose;
  std::optional<Webhook> webhook;
  std::optional<WandbReporter::Subject> wandb_subject;
  std::optional<WandbReporter> wandb;
  std::optional<Descriptor> alive;
  std::optional<Tensorboard> board;
  std::optional<Stopwatch> since_progress;
  std::vector<std::string> exports;
  std::atomic<int64_t> step = 0, steps = 0;
  bool board_failed = false, has_begun = false;

  /// Slack shows "text", and Discord "content".
  void post(const char* event, const std::string& words, const Json& more = Json::object()) const {
    if (!webhook) return;
    const std::string text = concat(name, ": ", words).substr(0, longest_text);
    Json message{{"event", event},          {"run", name},  {"step", step.load()},
                 {"updates", steps.load()}, {"text", text}, {"content", text}};
    message.update(more);
    webhook->post(message);
  }

  void to_board(const std::function<void(const Tensorboard&)>& write) {
    if (std::exchange(board_failed, true)) return;
    attempt("TensorBoard's file", [&] {
      write(board ? *board : board.emplace(folder / "tensorboard"));
      board_failed = false;
    });
  }

  void end(const Outcome& outcome) {
    if (outcome.status == done) step = std::max(step.load(), steps.load());
    const char* state = outcome.status == done ? "finished" : (outcome.status > first_signal ? "stopped" : "failed");
    Json status{{"state", state}, {"exit_status", outcome.status}};
    if (outcome.status == done) status["exports"] = exports;
    if (!outcome.message.empty()) status["message"] = outcome.message;
    post(state, concat(state, " at step ", step.load(), outcome.message.empty() ? "" : ". ", outcome.message), status);
    if (alive) {
      set_disk_patience({});
      attempt("status.json", [&] { write_status(folder, status); });
    }
    if (alive && status["state"] == "failed") {
      attempt("doctor.txt", [&] {
        write_file(folder / "doctor.txt",
                   without_secrets(concat("The run failed: ", outcome.message, "\n\n", diagnose())));
      });
    }
    if (webhook) webhook->finish();
    if (wandb) wandb->finish(outcome.status);
  }
};

Trackers::Trackers(const fs::path& folder, const std::string& name, std::function<std::string()> diagnose)
    : state_(std::make_shared<State>()) {
  state_->folder = folder;
  state_->name = name;
  state_->diagnose = std::move(diagnose);
  if (const std::string url = variable("GESSO_WEBHOOK"); !url.empty()) state_->webhook.emplace(url);
  before_exit([state = state_](const Outcome& outcome) { state->end(outcome); });
}

void Trackers::report_to_wandb(const std::string& project, const Json& settings) const {
  if (state_) state_->wandb_subject = {.project = project, .name = state_->name, .settings = settings};
}

void Trackers::open(int64_t steps, const std::vector<fs::path>& exports) const {
  if (!state_) return;
  state_->steps = steps;
  state_->exports.assign(exports.begin(), exports.end());
  // One that was left for an earlier process must not stop this one.
  if (!is_marked_alive(state_->folder / "console.log")) take_request(state_->folder, "stop");
  attempt("status.json", [&] {
    mark_alive(state_->alive.emplace(state_->folder / "train.log", O_RDONLY | O_CREAT));
    write_status(state_->folder, {{"state", "running"}});
  });
  std::thread(watch_for_stop, state_->folder).detach();
}

void Trackers::moved(const fs::path& folder) const {
  if (state_) state_->folder = folder;
}

void Trackers::resumed(int64_t step) const {
  if (!state_) return;
  state_->step = step;
  const bool is_first = !std::exchange(state_->has_begun, true);
  // A new run draws its samples of step 0 anew.
  state_->to_board([&](const Tensorboard& board) { board.restart_at(is_first && step == 0 ? 0 : step + 1); });
  if (is_first && state_->wandb_subject)
    attempt("wandb.json", [&] { state_->wandb.emplace(state_->folder, *state_->wandb_subject, step); });
}

void Trackers::updated(const Json& metrics) const {
  if (!state_) return;
  state_->step = metrics["step"].get<int64_t>();
  const std::map<std::string, double> values = scalars_of(metrics);
  if (state_->wandb) state_->wandb->add_scalars(state_->step, values);
  state_->to_board([&](const Tensorboard& board) { board.add_scalars(state_->step, values); });
  if (state_->since_progress && state_->since_progress->seconds() < seconds_between_progress) return;
  state_->since_progress.emplace();
  state_->post(
      "progress",
      concat("step ", metrics["step"], " of ", state_->steps.load(), ", loss ", with_digits(metrics["loss"], 4)),
      values);
}

void Trackers::saved(int64_t step) const {
  if (state_) state_->post("saved", concat("saved the checkpoint of step ", step), {{"step", step}});
}

void Trackers::exported(int64_t step, const std::vector<fs::path>& names) const {
  if (!state_) return;
  state_->post("exported", "exported " + names[0].filename().string(),
               {{"step", step}, {"exports", std::vector<std::string>(names.begin(), names.end())}});
}

void Trackers::sampled(int64_t step, size_t prompt, const fs::path& name) const {
  if (!state_ || !fs::exists(state_->folder / name)) return;
  const std::string key = concat("samples/", prompt + 1);
  const fs::path file = state_->folder / name;
  state_->to_board([&](const Tensorboard& board) { board.add_png(step, key, MappedFile(file).bytes()); });
  if (state_->wandb) state_->wandb->add_png(step, key, file);
}

}  // namespace gesso
