#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "files/paths.h"

struct XXH3_state_s;

namespace gesso {

/// XXH3 with 128 bits, as 32 hexadecimal digits. It guards against accidents, not against attackers.
class Digest {
 public:
  Digest();
  Digest& add(std::string_view bytes);
  std::string hex() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

inline std::string digest(std::string_view bytes) { return Digest().add(bytes).hex(); }

std::string digest_file(const fs::path& file);

/// Of a few evenly spread bytes. It tells one model from another, and misses a small edit.
std::string sampled_digest(const std::vector<fs::path>& files);

/// For large files: the digest is kept in `memo_folder` until the file's size, times or inode change.
std::string remembered_digest(const fs::path& file, const fs::path& memo_folder);

}  // namespace gesso
