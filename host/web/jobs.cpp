#include "web/jobs.h"

#include <fcntl.h>

#include <chrono>
#include <csignal>

#include "checkpoint/run_status.h"
#include "files/atomic_write.h"
#include "files/child.h"
#include "report/run_reader.h"
#include "util/system.h"
#include "util/text.h"
#include "web/run_files.h"
#include "web/server.h"

namespace gesso::web {
namespace {

constexpr int64_t tail_bytes = 16 << 10;

Json list_in(const Json& request, const char* key, bool (*is_valid)(const Json&), const char* expected) {
  Json list = request.value(key, Json::array());
  if (!list.is_array() || !std::ranges::all_of(list, is_valid))
    fail(key, " should be a list of ", expected, ", but is ", to_text(list).substr(0, 200), ".");
  return list;
}

/// That can be a flag's value. After "--prompt=" alone, the next argument would be taken for it.
bool is_text(const Json& value) {
  const std::string text = value.is_string() ? value.get<std::string>() : "";
  return !text.empty() && text.find('\0') == std::string::npos;
}

}  // namespace

int64_t count_in(const Json& request, const char* key, int64_t most) {
  const Json value = request.value(key, Json());
  if (!value.is_number_integer() || value < 1 || value > most)
    fail(key, " should be a whole number from 1 to ", most, ", but is ", to_text(value).substr(0, 200), ".");
  return value;
}

RunJob::RunJob(const Roots& roots, fs::path run, std::string kind)
    : roots_(roots), run_(std::move(run)), kind_(std::move(kind)) {
  if (std::ranges::count(job_kinds, kind_) == 0)
    throw Refusal(404, concat("There is no job called ", to_text(kind_), ". There are grid, export and resize."));
}

fs::path RunJob::own(const char* extension) const { return run_ / "jobs" / (kind_ + extension); }

void RunJob::record(const Json& value) const { write_file(roots_.confined(own(".json")), to_text(value, 2) + "\n"); }

bool RunJob::is_running() const { return is_marked_alive(own(".log")); }

bool RunJob::is_pending() const { return is_running() || read_or_empty(own(".json"))["state"] == "queued"; }

// Each of these commands prints to stdout only once it is done. So how one has ended is known without its exit status,
// which is lost with the server that started it.
Json RunJob::status() const {
  const bool was_running = is_running();
  Json status = roots_.hold(own(".json")) ? read_or_empty(own(".json")) : Json::object();
  if (status.empty()) return status;
  status.erase("pid");
  const std::string logged = without_secrets(tail_of(own(".log"), tail_bytes));
  const std::string printed = tail_of(own(".out"), tail_bytes);
  const std::string error = last_error(logged);
  if (was_running || is_running()) {
    const std::vector<std::string> lines = split(logged, "\n");
    status.update({{"state", "running"}, {"progress", lines.empty() ? "" : lines.back()}});
  } else if (status["state"] == "running" && error.empty() && !printed.empty()) {
    status.update({{"state", "finished"}, {"printed", trim(printed)}});
  } else if (status["state"] == "running") {
    status.update(
        {{"state", "failed"},
         {"message", error.empty() ? "It was killed, perhaps because the machine ran out of memory." : error}});
  }
  return status;
}

RunJob::Command RunJob::grid(const Json& request) const {
  Command made{.words = {"grid", run_}, .result = unused_file(run_ / "grids/grid", ".png").lexically_relative(run_)};
  const auto is_number = [](const Json& value) { return value.is_number(); };
  for (const Json& strength : list_in(request, "strengths", is_number, "numbers"))
    made.words.push_back("--strengths=" + to_text(strength));
  for (const Json& prompt : list_in(request, "prompts", is_text, "texts that are not empty"))
    made.words.push_back("--prompt=" + prompt.get<std::string>());
  return made;
}

RunJob::Command RunJob::resize(const Json& request) const {
  const fs::path file = adapter_file(roots_, run_, request.value("name", ""));
  const int64_t rank = count_in(request, "rank", 65536);
  const fs::path stem = file.stem();
  const bool has_form = stem.extension() == ".diffusers";
  const fs::path result =
      unused_file(run_ / "resized" / concat((has_form ? stem.stem() : stem).string(), "-rank", rank),
                  has_form ? ".diffusers.safetensors" : ".safetensors");
  return {.words = {"adapter", "resize", file, concat("--rank=", rank)}, .result = result.lexically_relative(run_)};
}

// Paths are absolute, and the user's values are joined to their flags, so that neither can be read as a flag.
RunJob::Command RunJob::command(const Json& request) const {
  if (kind_ == "export") {
    roots_.confined(run_ / "exports");
    Command made{.words = {"export", run_, concat("--step=", count_in(request, "step", INT32_MAX))}};
    if (is_text(request.value("dtype", Json()))) made.words.push_back("--dtype=" + request["dtype"].get<std::string>());
    return made;
  }
  Command made = kind_ == "grid" ? grid(request) : resize(request);
  made.words.push_back("--out=" + roots_.confined(run_ / made.result).string());
  return made;
}

void RunJob::enqueue(const Json& request) const {
  command(request);
  record({{"state", "queued"},
          {"since", std::chrono::system_clock::now().time_since_epoch().count()},
          {"request", request}});
}

pid_t RunJob::start(const Json& request, std::vector<std::string> flags) const {
  const Command made = command(request);
  make_folder(roots_.confined(own(".log")).parent_path());
  constexpr int anew = O_RDWR | O_CREAT | O_TRUNC | O_NOFOLLOW;
  const Descriptor logged(own(".log"), anew);
  mark_alive(logged);
  flags.insert(flags.end(), made.words.begin(), made.words.end());
  const pid_t child = start_gesso(std::move(flags), Descriptor(own(".out"), anew), logged);
  record({{"state", "running"}, {"request", request}, {"file", made.result.string()}, {"pid", child}});
  return child;
}

void RunJob::cancel() const {
  if (!is_pending()) throw Refusal(409, concat("No ", kind_, " is queued or running, so there is none to cancel."));
  Json written = read_or_empty(own(".json"));
  const pid_t child = written.value("pid", 0);
  written["state"] = "stopped";
  record(written);
  // The number may have gone to another process since an earlier server wrote it down.
  std::error_code gone;
  if (fs::equivalent(concat("/proc/", child, "/fd/2"), own(".log"), gone)) kill(child, SIGTERM);
}

void RunJob::give_up(const std::string& message) const { record({{"state", "failed"}, {"message", message}}); }

}  // namespace gesso::web
