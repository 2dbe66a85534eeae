#include "checkpoint/suspects.h"

#include <fcntl.h>
#include <gesso/error.h>
#include <gesso/log.h>

#include <fstream>

#include "files/descriptor.h"

namespace gesso {
namespace {

constexpr const char* file_name = "avoid.txt";

}  // namespace

std::string note_suspect(const fs::path& run_folder, const std::string& suspect) {
  if (suspect.empty()) return "";
  Descriptor(run_folder / file_name, O_WRONLY | O_CREAT | O_APPEND).write(suspect + "\n");
  return concat("\nThe GPU cannot go on in this process. Run the same command again: it continues without the ",
                suspect, ".");
}

std::vector<std::string> read_suspects(const fs::path& run_folder) {
  std::vector<std::string> suspects;
  std::ifstream file(run_folder / file_name);
  for (std::string line; std::getline(file, line);) {
    log::info(concat("Avoiding the ", suspects.emplace_back(line), ", which ran when the GPU failed. Delete ",
                     (run_folder / file_name).string(), " to try it again."));
  }
  return suspects;
}

}  // namespace gesso
