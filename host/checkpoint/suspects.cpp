#include "checkpoint/suspects.h"

#include <fcntl.h>
#include <gesso/error.h>
#include <gesso/log.h>

#include <charconv>
#include <fstream>

#include "files/descriptor.h"
#include "util/text.h"

namespace gesso {
namespace {

constexpr const char* file_name = "avoid.txt";
constexpr std::string_view waiting = "wait for every kernel up to step ";
constexpr int64_t awaited_steps = 100;

std::vector<std::string> lines_of(const fs::path& run_folder) {
  std::vector<std::string> lines;
  std::ifstream file(run_folder / file_name);
  for (std::string line; std::getline(file, line);) {
    if (!trim(line).empty()) lines.emplace_back(trim(line));
  }
  return lines;
}

}  // namespace

std::string note_fatal_error(const fs::path& run_folder, const FatalError& error) {
  const auto note = [&](const std::string& line, const std::string& consequence) {
    Descriptor(run_folder / file_name, O_WRONLY | O_CREAT | O_APPEND).write(line + "\n");
    return "\nThe GPU cannot go on in this process. Run the same command again: it continues " + consequence + ".";
  };
  if (!error.kernel.empty()) return note(error.kernel, "without the " + error.kernel);
  const int64_t awaited = last_awaited_step(run_folder);
  if (error.step < awaited) {
    return "\nThe GPU cannot go on in this process, and none of the fast kernels was running. Check the card and its "
           "driver with `nvidia-smi -q` and `dmesg`, and run the same command again.";
  }
  // The same micro-batches have run kernel by kernel without a fault.
  if (awaited > 0 && !error.strategy.empty())
    return note(error.strategy, "without the " + error.strategy + " strategy");
  const int64_t last = error.step + awaited_steps;
  return note(concat(waiting, last), concat("more slowly up to step ", last, ", to find the kernel that is at fault"));
}

std::vector<std::string> read_suspects(const fs::path& run_folder) {
  std::vector<std::string> suspects = lines_of(run_folder);
  std::erase_if(suspects, [](const std::string& line) { return line.starts_with(waiting); });
  for (const std::string& suspect : suspects) {
    log::info(concat("Avoiding the ", suspect, ", which ran when the GPU failed. Delete ",
                     (run_folder / file_name).string(), " to try it again."));
  }
  return suspects;
}

int64_t last_awaited_step(const fs::path& run_folder) {
  int64_t last = 0;
  for (const std::string& line : lines_of(run_folder)) {
    if (line.starts_with(waiting)) std::from_chars(line.data() + waiting.size(), line.data() + line.size(), last);
  }
  return last;
}

}  // namespace gesso
