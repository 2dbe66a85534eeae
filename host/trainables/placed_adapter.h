#pragma once

#include "trainables/adapter_file.h"
#include "trainables/adapter_keys.h"

namespace gesso {

/// An adapter's file, with its entries sorted by the weights that they change, so that it can be read layer by layer.
class PlacedAdapter {
 public:
  struct Change {
    const AdapterFile::Entry* entry = nullptr;
    KeyPlace place;
  };
  /// Of one weight, in the order of their rows. There are several where the file has a fused matrix by its parts.
  using Changes = std::vector<Change>;

  /// `file` must outlive it. `model` is that of the index, for messages.
  PlacedAdapter(const AdapterFile& file, const KeyIndex& index, std::string model);

  const AdapterFile& file() const { return *file_; }
  const std::map<const WeightState*, Changes>& by_weight() const { return by_weight_; }
  /// Those for weights that the model's files may have, and that are never read.
  const std::vector<const AdapterFile::Entry*>& dropped() const { return dropped_; }

  /// For a layer's matrix. Null if no kind takes them.
  std::shared_ptr<AttachedAdapter> adapter_of(const Changes& changes, at::Device device, double strength);
  /// For a bias, a norm or an embedding, which ComfyUI's extraction and LyCORIS's train_norm change: what is added.
  Tensor offset_of(const Changes& changes);

  /// An `Error` if a tensor fits no weight, or was left over when its layer was read.
  void require_all_taken() const;

 private:
  void leave(const AdapterFile::Entry& entry, const StoredUpdate& update);

  const AdapterFile* file_;
  std::string model_;
  std::map<const WeightState*, Changes> by_weight_;
  std::vector<const AdapterFile::Entry*> dropped_;
  std::vector<std::string> left_;
};

}  // namespace gesso
