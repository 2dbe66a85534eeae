#pragma once

#include <gesso/model_files.h>

#include <set>

#include "model/weight_files.h"

namespace gesso {

struct NetworkSpec;

/// Of a weight file, or of the folder of one part.
StoredTensors read_part_header(const fs::path& path);

/// The host's side of `ModelFiles`.
class ModelSource final : public ModelFiles {
 public:
  /// `location` is an absolute path, or a hub id. `tokenizers` is a folder that overrides the model's, or empty.
  ModelSource(const std::string& location, fs::path tokenizers);

  bool has(const std::string& name) const override;
  ConfigFile config(const std::string& name) const override;
  const StoredTensors* single_file() const override { return single_file_ ? &*single_file_ : nullptr; }
  StoredTensors read_header(const fs::path& path) const override { return read_part_header(path); }
  void describe(const std::string& name, const std::string& json) override { described_[name] = json; }
  void locate(const std::string& folder, StoredTensors tensors) override { located_[folder] = std::move(tensors); }
  std::function<fs::path()> tokenizer(const std::string& folder, const std::vector<std::string>& on_hub) override;
  void assume_identity(const std::string& folder, const std::string& layer, int64_t features) override;

  /// Call it before the first `weights` of that folder, whose choice then stands.
  void wish(const std::string& folder, VariantWish variant) { wishes_[folder] = std::move(variant); }
  /// Those that have been chosen, by their folders.
  std::map<std::string, std::string> variants() const;

  /// The tensors of a network, fetched if need be. `whole` includes shards that it does not use.
  StoredTensors weights(const NetworkSpec& network, bool whole = false) const;
  /// Whether they are somewhere else than in the model's own folder.
  bool is_located(const std::string& folder) const { return located_.contains(folder); }

  /// Whether they can be read without a download, on every machine of a run.
  bool is_local(const std::string& folder) const;

  /// The contents of the index, and of every config that the family read or supplied.
  std::map<std::string, std::string> configs() const;
  /// The local files of every tokenizer, by their names in a diffusers folder.
  std::map<std::string, fs::path> tokenizer_files() const;

 private:
  StoredTensors in_folder(const NetworkSpec& network, bool whole) const;

  std::string location_;
  fs::path tokenizers_folder_;
  std::shared_ptr<Store> store_;  ///< null for a single file
  std::optional<StoredTensors> single_file_;
  std::map<std::string, std::string> described_;
  std::map<std::string, StoredTensors> located_;
  std::map<std::string, std::pair<std::string, int64_t>> identities_;  ///< by folder: a layer, and its features
  std::map<std::string, std::function<fs::path()>> tokenizers_;
  mutable std::map<std::string, VariantWish> wishes_;
  mutable std::set<std::string> read_;
};

}  // namespace gesso
