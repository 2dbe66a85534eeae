#pragma once

#include <gesso/tensor.h>

#include <set>

#include "files/paths.h"

namespace gesso {

class OpenedModel;
struct Network;

/// Encoded images and captions on disk, shared between runs. An entry is a safetensors file with a checksum, named
/// by a digest of all that went into it.
class DiskCache {
 public:
  explicit DiskCache(const fs::path& folder) : folder_(folder / "v1") {}

  bool has(const std::string& key) const { return fs::exists(file(key)); }
  /// A damaged entry is reported.
  bool has_whole(const std::string& key) const;
  /// An `Error` if it is missing or damaged.
  TensorMap read(const std::string& key) const;
  void write(const std::string& key, const TensorMap& tensors) const;

  /// A digest of a network's config and weights.
  std::string identity(const OpenedModel& opened, const Network& network) const;

  fs::path file(const std::string& key) const { return folder_ / key.substr(0, 2) / (key + ".safetensors"); }

  /// For an entry too large to check on every read: its digest is kept beside it, and compared when it has changed.
  void seal(const fs::path& file) const;
  bool is_sealed(const fs::path& file) const;

  struct Pruned {
    int64_t files = 0, bytes = 0;
  };

  /// Deletes the entries whose keys begin with none of these digests, and what crashes have left. Nothing else in the
  /// folder is touched.
  Pruned keep_only(const std::set<std::string>& digests) const;

 private:
  fs::path folder_;
};

}  // namespace gesso
