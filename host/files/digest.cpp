#include "files/digest.h"

#include <gesso/error.h>
#include <xxhash.h>

#include <iomanip>

#include "files/atomic_write.h"
#include "files/mapped_file.h"
#include "files/stamp.h"
#include "util/watchdog.h"

namespace gesso {

Digest::Digest() : state_(XXH3_createState(), &XXH3_freeState) { XXH3_128bits_reset(state_.get()); }

Digest& Digest::add(std::string_view bytes) {
  XXH3_128bits_update(state_.get(), bytes.data(), bytes.size());
  return *this;
}

std::string Digest::hex() const {
  const XXH128_hash_t hash = XXH3_128bits_digest(state_.get());
  return concat(std::hex, std::setfill('0'), std::setw(16), hash.high64, std::setw(16), hash.low64);
}

std::string digest_file(const fs::path& file) {
  Digest result;
  MappedFile(file).for_each_part([&](std::string_view part) {
    result.add(part);
    note_progress();
  });
  return result.hex();
}

std::string sampled_digest(const std::vector<fs::path>& files) {
  constexpr size_t samples = 256;
  constexpr size_t sample_size = 256;
  Digest result;
  for (const fs::path& file : files) {
    const MappedFile mapped(file);
    const std::string_view bytes = mapped.bytes();
    for (size_t i = 0; i < samples; ++i) {
      result.add(bytes.substr(bytes.size() / samples * i, sample_size));
      MappedFile::release(bytes);  // the system may have mapped megabytes around it
    }
  }
  return result.hex();
}

std::string remembered_digest(const fs::path& file, const fs::path& memo_folder) {
  struct stat status = {};
  if (stat(file.c_str(), &status) != 0) return digest_file(file);
  const fs::path memo = memo_folder / digest(fs::canonical(file).string() + stamp_of(status));
  std::error_code absent;
  if (fs::file_size(memo, absent) == digest("").size()) return std::string(MappedFile(memo).bytes());
  std::string result = digest_file(file);
  write_file(memo, result);
  return result;
}

}  // namespace gesso
