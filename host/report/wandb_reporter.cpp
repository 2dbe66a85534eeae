#include "report/wandb_reporter.h"

#include <gesso/log.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <fstream>
#include <mutex>
#include <random>
#include <thread>

#include "data/png_metadata.h"
#include "files/atomic_write.h"
#include "files/digest.h"
#include "files/mapped_file.h"
#include "hub/wandb.h"
#include "report/run_reader.h"
#include "util/progress.h"

namespace gesso {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr size_t most_rows_waiting = 100'000, most_in_a_request = 2000;
constexpr double shortest_pause = 0.5, usual_pause = 15, longest_pause = 60;
constexpr double heartbeat_seconds = 30;  // a run that stays silent is shown as crashed
constexpr double patience_for_an_answer = 5, patience_at_the_end = 20;

struct Row {
  int64_t step = 0;
  Json values = Json::object();
  std::map<std::string, fs::path> images;  ///< that are not yet uploaded
};

/// A run that starts from nothing is a new one there too.
std::string run_id(const fs::path& folder, int64_t step) {
  constexpr size_t length = 12;
  const Json kept = read_or_empty(folder / "wandb.json").value("id", Json());
  std::string id = kept.is_string() ? kept.get<std::string>() : "";
  if (step > 0 && !id.empty() && id.find_first_not_of("0123456789abcdefghijklmnopqrstuvwxyz") == std::string::npos)
    return id;
  std::random_device random;
  id = digest(concat(random(), " ", random())).substr(0, length);
  write_file(folder / "wandb.json", to_text(Json{{"id", id}}) + "\n");
  return id;
}

double unix_time() { return Seconds(std::chrono::system_clock::now().time_since_epoch()).count(); }

}  // namespace

std::map<std::string, double> scalars_of(const Json& metrics) {
  std::map<std::string, double> values;
  for (const auto& [name, value] : metrics.items()) {
    if (value.is_number() && name != "step") values[name] = value;
    if (!value.is_object()) continue;
    for (const auto& inner : value.items()) {
      if (inner.value().is_number()) values[name + "/" + inner.key()] = inner.value();
    }
  }
  return values;
}

struct WandbReporter::Outbox {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Row> rows;  ///< the last is still being filled, until the run ends
  std::optional<int> exit_status;
  int64_t answers = 0;
  bool closed = false;
  const Stopwatch since_start;
  std::atomic<bool> warned = false;

  /// Null for an earlier step. Hold the mutex.
  Row* row_of(int64_t step) {
    if (closed || exit_status || (!rows.empty() && step < rows.back().step)) return nullptr;
    if (rows.empty() || step > rows.back().step) {
      if (rows.size() == most_rows_waiting) rows.pop_front();
      rows.push_back({.step = step, .values = {{"_timestamp", unix_time()}, {"_runtime", since_start.seconds()}}});
    }
    return &rows.back();
  }

  void warn(const std::string& what) {
    if (!warned.exchange(true)) log::warn(concat("Weights & Biases ", what));
  }
};

class WandbReporter::Sender {
 public:
  Sender(std::shared_ptr<Outbox> outbox, fs::path folder, Subject subject, int64_t step)
      : outbox_(std::move(outbox)),
        folder_(std::move(folder)),
        subject_(std::move(subject)),
        id_(run_id(folder_, step)),
        first_step_(step) {}

  void operator()() {
    try {
      send_until_the_end();
    } catch (const std::exception& error) {
      outbox_->warn(concat("takes no reports (", error.what(), "), and the run goes on without. Check WANDB_API_KEY, ",
                           "WANDB_ENTITY and WANDB_BASE_URL."));
    }
    const std::scoped_lock lock(outbox_->mutex);
    outbox_->closed = true;
    outbox_->rows.clear();
    outbox_->changed.notify_all();
  }

 private:
  // The pause grows with the run, so that the first steps show at once, and a long run keeps to the server's limits.
  void send_until_the_end() {
    std::optional<int> exit_status;
    for (double pause = 0; !exit_status;) {
      exit_status = wait(pause);
      try {
        if (!run_) connect();
        send_rows();
        if (exit_status) run_->finish(*exit_status);
        pause = std::clamp(outbox_->since_start.seconds() / 10, shortest_pause, usual_pause);
      } catch (const wandb::Refusal&) {
        throw;
      } catch (const Error& error) {
        outbox_->warn(concat("failed (", error.what(), "). The run goes on, and what waits is sent once it answers."));
        pause = std::clamp(2 * pause, shortest_pause, longest_pause);
      }
    }
  }

  std::optional<int> wait(double seconds) {
    std::unique_lock lock(outbox_->mutex);
    outbox_->changed.wait_for(lock, Seconds(seconds), [&] { return outbox_->exit_status.has_value(); });
    return outbox_->exit_status;
  }

  void note_answer() {
    const std::scoped_lock lock(outbox_->mutex);
    ++outbox_->answers;
    outbox_->changed.notify_all();
  }

  void connect() {
    const wandb::Run& run = run_.emplace(subject_.project, id_, subject_.name, subject_.settings);
    note_answer();
    log::info("Reporting to " + run.page());
    if (run.last_step() >= first_step_) return;
    std::ifstream metrics(folder_ / "metrics.jsonl");
    for (std::string line; std::getline(metrics, line);) {
      const Json parsed = parse_json_or_null(line);
      if (!parsed.contains("step") || !parsed["step"].is_number_integer() || parsed["step"] > first_step_) break;
      Row& row = taken_.emplace_back(Row{.step = parsed["step"], .values = scalars_of(parsed)});
      row.values["_timestamp"] = unix_time();
    }
  }

  void take_rows() {
    const std::scoped_lock lock(outbox_->mutex);
    std::deque<Row>& rows = outbox_->rows;
    for (; rows.size() > (outbox_->exit_status ? 0 : 1) && taken_.size() < most_in_a_request; rows.pop_front()) {
      if (!taken_.empty() && taken_.back().step == rows.front().step) {
        taken_.back().images.merge(rows.front().images);  // the samples that a resumed run makes up for
      } else {
        taken_.push_back(std::move(rows.front()));
      }
    }
  }

  void send_rows() {
    for (take_rows(); !taken_.empty() || since_sent_.seconds() > heartbeat_seconds; take_rows()) {
      std::erase_if(taken_, [&](const Row& row) { return row.step <= run_->last_step(); });
      std::vector<Json> batch;
      for (Row& row : taken_) {
        upload_images(row);
        batch.emplace_back(row.values)["_step"] = row.step;
        if (batch.size() == most_in_a_request) break;
      }
      const bool is_full = batch.size() == most_in_a_request;
      const auto count = std::ssize(batch);
      run_->append(std::move(batch));
      taken_.erase(taken_.begin(), taken_.begin() + count);
      since_sent_ = Stopwatch();
      note_answer();
      if (!is_full && !wait(0)) return;
    }
  }

  // An image that will not go must not hold up the numbers for long.
  void upload_images(Row& row) {
    constexpr int most_tries = 3;
    for (; !row.images.empty(); row.images.erase(row.images.begin())) {
      const auto& [key, file] = *row.images.begin();
      try {
        row.values[key] = run_->upload_png(key, row.step, MappedFile(file).bytes(), png_metadata(file));
        failed_uploads_ = 0;
        note_answer();
      } catch (const Error& error) {
        if (++failed_uploads_ < most_tries && !wait(0)) throw Error(error.what());
        outbox_->warn(concat("did not get ", file.filename().string(), " (", error.what(), "). The run goes on."));
      }
    }
  }

  std::shared_ptr<Outbox> outbox_;
  fs::path folder_;
  Subject subject_;
  std::string id_;
  int64_t first_step_;
  std::optional<wandb::Run> run_;
  std::deque<Row> taken_;  ///< from the outbox, and not yet on the server
  Stopwatch since_sent_;
  int failed_uploads_ = 0;  ///< in a row
};

WandbReporter::WandbReporter(const fs::path& folder, Subject subject, int64_t step)
    : outbox_(std::make_shared<Outbox>()) {
  std::thread(Sender(outbox_, folder, std::move(subject), step)).detach();
}

void WandbReporter::add_scalars(int64_t step, const std::map<std::string, double>& values) const {
  const std::scoped_lock lock(outbox_->mutex);
  if (Row* row = outbox_->row_of(step)) row->values.update(Json(values));
}

void WandbReporter::add_png(int64_t step, const std::string& key, const fs::path& file) const {
  const std::scoped_lock lock(outbox_->mutex);
  if (Row* row = outbox_->row_of(step)) row->images[key] = file;
}

void WandbReporter::finish(int exit_status) const {
  std::unique_lock lock(outbox_->mutex);
  outbox_->exit_status = exit_status;
  outbox_->changed.notify_all();
  for (const Stopwatch waited; !outbox_->closed;) {
    const auto has_moved = [&, answers = outbox_->answers] { return outbox_->closed || outbox_->answers > answers; };
    const double patience = std::min(patience_for_an_answer, patience_at_the_end - waited.seconds());
    if (patience > 0 && outbox_->changed.wait_for(lock, Seconds(patience), has_moved)) continue;
    return outbox_->warn("is slow to answer, so it lacks the end of the run. The run's folder has all of it.");
  }
}

}  // namespace gesso
