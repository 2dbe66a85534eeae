#include "files/atomic_write.h"

#include <fcntl.h>
#include <gesso/error.h>

#include <random>

namespace gesso {
namespace {

constexpr std::string_view partial_prefix = ".gesso-partial-";

void publish(const fs::path& target, const std::function<void(const fs::path&)>& make) {
  const fs::path parent = fs::absolute(target).parent_path();
  make_folder(parent);
  std::random_device unique;  // process ids repeat across the machines that share a cache
  const fs::path temporary = parent / concat(partial_prefix, std::hex, unique(), unique());
  try {
    make(temporary);
    fs::rename(temporary, target);
  } catch (...) {
    std::error_code ignored;
    fs::remove_all(temporary, ignored);
    throw;
  }
  Descriptor(parent, O_RDONLY).sync();
}

}  // namespace

void make_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) fail("Cannot create the folder ", folder.string(), ": ", error.message(), ". Choose another place.");
}

void write_file(const fs::path& file, const std::function<void(const Descriptor&)>& fill) {
  publish(file, [&](const fs::path& temporary) {
    const Descriptor output(temporary, O_WRONLY | O_CREAT | O_EXCL);
    fill(output);
    output.sync();
  });
}

void write_file(const fs::path& file, std::string_view bytes) {
  write_file(file, [&](const Descriptor& output) { output.write(bytes); });
}

void write_folder(const fs::path& folder, const std::function<void(const fs::path&)>& fill) {
  publish(folder, [&](const fs::path& temporary) {
    make_folder(temporary);
    fill(temporary);
    Descriptor(temporary, O_RDONLY).sync();
  });
}

bool is_partial(const fs::path& path) { return path.filename().string().starts_with(partial_prefix); }

}  // namespace gesso
