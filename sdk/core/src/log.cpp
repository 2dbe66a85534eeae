#include <gesso/runtime/log_sinks.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/basic_file_sink.h>
#include <spdlog/sinks/ringbuffer_sink.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <mutex>
#include <utility>

namespace gesso::log {
namespace {

constexpr std::string_view clear_line = "\r\033[K";

struct State {
  std::mutex mutex;
  std::string status, last_warning, speaker;
  Voice voice = Voice::all;
  /// Holds lines until there is a run folder to write them to.
  std::shared_ptr<spdlog::sinks::ringbuffer_sink_st> early = std::make_shared<spdlog::sinks::ringbuffer_sink_st>(256);
  spdlog::logger file{"", early};
};

State& state() {
  static State instance;
  return instance;
}

void write(spdlog::level::level_enum level, std::string_view prefix, std::string_view line) {
  State& log = state();
  const std::scoped_lock lock(log.mutex);
  log.file.log(level, line);
  if (level != spdlog::level::err && log.voice != Voice::all &&
      (log.voice == Voice::errors || level != spdlog::level::warn))
    return;
  std::string text(log.status.empty() ? "" : clear_line);
  std::cerr << text.append(prefix)
                   .append(level == spdlog::level::warn ? log.speaker : "")
                   .append(line)
                   .append("\n")
                   .append(log.status);
}

}  // namespace

void info(std::string_view line) { write(spdlog::level::info, "", line); }
void warn(std::string_view line) {
  {
    const std::scoped_lock lock(state().mutex);
    if (std::exchange(state().last_warning, line) == line) return;
  }
  write(spdlog::level::warn, "warning: ", line);
}

void error(std::string_view line) { write(spdlog::level::err, "error: ", line); }

void set_voice(Voice voice, std::string_view speaker) {
  const std::scoped_lock lock(state().mutex);
  state().voice = voice;
  state().speaker = speaker;
}

void record(std::string_view line) {
  const std::scoped_lock lock(state().mutex);
  state().file.log(spdlog::level::info, line);
}

void also_to_file(const std::filesystem::path& file) {
  State& log = state();
  const std::scoped_lock lock(log.mutex);
  auto sink = std::make_shared<spdlog::sinks::basic_file_sink_st>(file.string());
  sink->set_pattern("%Y-%m-%d %H:%M:%S %l: %v");
  for (const auto& message : log.early->last_raw()) sink->log(message);
  log.file.sinks() = {sink};
  log.file.flush_on(spdlog::level::info);
}

bool interactive() {
  const char* terminal = std::getenv("TERM");
  return isatty(STDERR_FILENO) != 0 && (terminal == nullptr || std::string_view(terminal) != "dumb");
}

void status(std::string_view line) {
  State& log = state();
  const std::scoped_lock lock(log.mutex);
  if (line == log.status || log.voice != Voice::all) return;
  log.status = line;
  std::cerr << std::string(clear_line).append(line);
}

}  // namespace gesso::log
