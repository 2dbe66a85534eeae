#pragma once

#include "trainables/adapter_file.h"

namespace gesso {

/// What an adapter's file says by itself, with no model to read it against.
class Survey {
 public:
  struct Layer {
    const AdapterFile::Entry* entry = nullptr;
    AdapterSite site;  ///< the one that its tensors fit; without columns if they change no matrix
    std::string kind;  ///< empty if no kind takes it
    std::optional<RankAndScale> rank;
    bool is_low_rank = false;
    bool is_difference = false;  ///< whether it is stored whole, as for a norm or a bias
    std::string fault;           ///< why it cannot be read
  };

  /// Reads each layer once, and keeps none. An `Error` if the file is damaged, or is no adapter.
  Survey(const fs::path& path, const AdapterKinds& kinds);
  Survey(const Survey&) = delete;
  Survey& operator=(const Survey&) = delete;

  const AdapterFile& file() const { return file_; }
  const std::vector<Layer>& layers() const { return layers_; }
  /// kohya's keys have underscores where diffusers' have dots.
  bool is_in_kohyas_form() const;
  /// The narrowest of fp16, bf16 and fp32 that holds its matrices.
  at::ScalarType type() const;

  /// Why some of it cannot be read; empty if all can.
  std::string fault() const;
  /// Of a layer that is of low rank.
  ops::Lora update_of(const Layer& layer) const;

 private:
  Layer measure(const AdapterFile::Entry& entry) const;
  std::shared_ptr<AttachedAdapter> read(const AdapterSite& site, StoredUpdate stored) const;

  AdapterFile file_;
  std::vector<Layer> layers_;
};

}  // namespace gesso
