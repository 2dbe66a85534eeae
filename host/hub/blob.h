#pragma once

#include <memory>
#include <optional>

#include "files/descriptor.h"

/// Files in the hub's cache, which other programs and other machines use at the same time.
namespace gesso {

struct Blob {
  fs::path file;
  int64_t size = 0;
  std::string hash;  ///< empty if the server gives none
};

/// A SHA-256 of the contents, or git's SHA-1.
bool is_hub_hash(const std::string& tag);

/// Whether it is there, with its size and its hash.
bool is_whole(const Blob& blob);

/// The lock that huggingface_hub takes. It saves a second download, and nothing relies on it, since on a cluster's file
/// system it may succeed for everyone.
class BlobLock {
 public:
  BlobLock(const Blob& blob, const std::string& name);

 private:
  Descriptor file_;
};

class BlobHash;

/// A download under a name of its own, which no other process writes to. Unless it is published or found to be wrong,
/// it is left for the next attempt.
class PartialBlob {
 public:
  /// If it `resumes`, it starts with the bytes of the longest download that has been abandoned.
  PartialBlob(Blob blob, bool resumes);
  ~PartialBlob();
  PartialBlob(const PartialBlob&) = delete;
  PartialBlob& operator=(const PartialBlob&) = delete;

  int64_t size() const { return size_; }
  void add(std::string_view bytes);
  void clear();

  /// Returns whether the bytes were right, and so have become the blob. Wrong ones are deleted.
  bool publish();

 private:
  void take_over();

  Blob blob_;
  Descriptor output_;
  std::shared_ptr<BlobHash> hash_;
  int64_t size_ = 0;
};

}  // namespace gesso
