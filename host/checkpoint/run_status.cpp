#include "checkpoint/run_status.h"

#include <fcntl.h>
#include <unistd.h>

#include "files/atomic_write.h"
#include "files/text_file.h"

namespace gesso {

Json read_status(const fs::path& folder) {
  try {
    const std::string text = read_text(folder / "status.json", {.most_mebibytes = 64});
    const Json status = parse_json_or_null(text);
    return status.contains("state") && status["state"].is_string() ? status : Json::object();
  } catch (const Error&) {
    return Json::object();
  }
}

void write_status(const fs::path& folder, const Json& status) {
  write_file(folder / "status.json", to_text(status, 2) + "\n");
}

// These locks can be tested without being taken, so a watcher never gets in a run's way.
void mark_alive(const Descriptor& file) {
  struct flock lock = {.l_type = F_RDLCK};
  fcntl(file.number(), F_OFD_SETLK, &lock);
}

bool is_marked_alive(const fs::path& file) {
  std::error_code absent;
  struct flock lock = {.l_type = F_WRLCK};
  return fs::is_regular_file(file, absent) && fcntl(Descriptor(file, O_RDONLY).number(), F_OFD_GETLK, &lock) == 0 &&
         lock.l_type != F_UNLCK;
}

void leave_request(const fs::path& folder, const std::string& what) { append_to_file(folder / (what + "-now"), ""); }

bool take_request(const fs::path& folder, const std::string& what) {
  return unlink((folder / (what + "-now")).c_str()) == 0;
}

}  // namespace gesso
