#pragma once

#include "config/config.h"
#include "files/safetensors.h"
#include "trainables/adapter.h"
#include "trainables/peft_config.h"

namespace gesso {

/// An adapter's file of any trainer, sorted by what its keys name. No value is read until it is asked for.
class AdapterFile {
 public:
  /// The tensors that change one weight or bias.
  struct Entry {
    std::string stem;
    bool of_bias = false;
    std::map<std::string, std::string> keys;  ///< by their usual suffixes

    const char* tensor() const { return of_bias ? "bias" : "weight"; }
    /// The suffix of a change that is stored whole, which it may not have.
    const char* difference() const { return of_bias ? "diff_b" : "diff"; }
  };

  AdapterFile(const fs::path& path, AdapterKinds kinds);

  const std::string& path() const { return path_; }
  const Safetensors& contents() const { return contents_; }
  const std::vector<Entry>& entries() const { return entries_; }
  /// Those that no kind knows, or that repeat another.
  const std::vector<std::string>& unknown_keys() const { return unknown_; }
  /// Those of a textual inversion that came with it.
  const std::vector<std::string>& embedding_keys() const { return embeddings_; }

  /// A copy in fp32. NaN and infinity are an `Error`.
  Tensor values(const std::string& key) const;
  /// The rows of its update, or 0 if its tensors do not say.
  int64_t rows_in(const Entry& entry) const;
  /// For these rows of a weight of the network in `folder`.
  StoredUpdate read(const Entry& entry, const RowSpan& rows, const std::optional<std::string>& folder) const;
  /// Null if no kind takes them.
  std::shared_ptr<AttachedAdapter> adapter_of(const AdapterSite& site, std::vector<StoredUpdate>& updates,
                                              double strength = 1) const;

  /// An `Error` if it is of a kind that is known by name, and that no plugin reads.
  void refuse_unread_kinds() const;
  [[noreturn]] void refuse(const std::string& what, const std::string& key) const;
  std::string way_out() const;

 private:
  Tensor copy_of(const std::string& key) const;

  std::string path_;
  Safetensors contents_;
  PeftConfig peft_;
  AdapterKinds kinds_;
  std::vector<Entry> entries_;
  std::vector<std::string> unknown_, embeddings_;
};

}  // namespace gesso
