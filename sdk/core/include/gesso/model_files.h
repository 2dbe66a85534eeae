#pragma once

#include <gesso/api.h>
#include <gesso/error.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace gesso {

/// A handle to a JSON config file of a model, which any thread may read. A key that is null counts as absent. An absent
/// key without a fallback, or a value of another type, is an `Error` that names the file and the key.
class GESSO_API ConfigFile {
 public:
  explicit ConfigFile(const std::filesystem::path& file);
  /// `name` stands for it in messages.
  ConfigFile(const std::string& name, const std::string& json);

  bool has(const std::string& key) const;
  bool flag(const std::string& key, bool fallback) const;
  double number(const std::string& key, std::optional<double> fallback = {}) const;
  int64_t integer(const std::string& key, std::optional<int64_t> fallback = {}) const;
  /// An integer that must be positive.
  int64_t size(const std::string& key, std::optional<int64_t> fallback = {}) const;
  std::vector<int64_t> sizes(const std::string& key, const std::vector<int64_t>& fallback = {}) const;
  /// Since SDK 1.1.
  std::vector<double> numbers(const std::string& key, const std::vector<double>& fallback) const;
  std::string text(const std::string& key, const std::optional<std::string>& fallback = {}) const;
  /// Empty if the key is absent.
  std::vector<std::string> texts(const std::string& key) const;
  /// A number, a list of numbers, or a list of lists, as rows: [1, [2, 3]] is {{1}, {2, 3}}. Empty if the key is
  /// absent.
  std::vector<std::vector<int64_t>> integer_rows(const std::string& key) const;
  /// The object under `key`, which is empty if the key is absent.
  ConfigFile section(const std::string& key) const;

  /// This object as JSON, with the keys of the JSON object `changes` in place of its own. Since SDK 1.1.
  std::string dump(const std::string& changes = "{}") const;

  /// Rejects `key` unless its `value` is what another part of the model, `other`, needs.
  void require(const std::string& key, int64_t value, int64_t needed, const std::string& other) const;

  /// Throws an `Error` saying that the value of `key` cannot be used, and what was expected.
  [[noreturn]] void reject(const std::string& key, const std::string& expected) const;

 private:
  struct State;
  explicit ConfigFile(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

/// The tensors that safetensors or GGUF files hold under one prefix, from their headers alone. Quantised ones have the
/// names and shapes of their decoded values.
struct GESSO_API StoredTensors {
  std::vector<std::filesystem::path> files;
  std::string prefix;
  std::map<std::string, std::vector<int64_t>> shapes;  ///< by their names without the prefix
  std::map<std::string, std::string> metadata;

  bool has(const std::string& name) const { return shapes.contains(name); }
  bool has_under(const std::string& start) const;
  /// How many of start0., start1. and so on there are.
  int64_t count(const std::string& start) const;
  /// An `Error` if there is no such tensor or axis.
  int64_t size(const std::string& name, size_t axis = 0) const;

  StoredTensors under(const std::string& start) const;
  StoredTensors without(const std::vector<std::string>& starts) const;
};

/// What `model.path` points to, seen as a diffusers folder, whether it is one, or is on the hub, or is a single file.
/// For a single file the family supplies what a folder would have. It is valid only during the call that gets it.
class GESSO_API ModelFiles {
 public:
  virtual ~ModelFiles() = default;

  /// Names are relative, such as "vae/config.json".
  virtual bool has(const std::string& name) const = 0;
  virtual ConfigFile config(const std::string& name) const = 0;

  /// Null for a folder.
  virtual const StoredTensors* single_file() const = 0;
  /// A weight file, or the folder of one part.
  virtual StoredTensors read_header(const std::filesystem::path& path) const = 0;

  /// Supplies a config file, in place of any that is there.
  virtual void describe(const std::string& name, const std::string& json) = 0;
  /// Says where the weights of a folder are, in place of any that are there.
  virtual void locate(const std::string& folder, StoredTensors tensors) = 0;

  /// Gives the local folder of a tokenizer when it is called, which may be at any later time and on any thread. Where
  /// neither `model.tokenizers` nor the model has `folder`, it is the first of `on_hub` ("owner/name", or
  /// "owner/name/folder") that is in the cache, or else the last, downloaded; unless the encoder's file holds one.
  virtual std::function<std::filesystem::path()> tokenizer(const std::string& folder,
                                                           const std::vector<std::string>& on_hub) = 0;

  /// Where the weights of `folder` have nothing for `layer`, its matrix is the identity. Since SDK 1.1.
  virtual void assume_identity(const std::string& folder, const std::string& layer, int64_t features) = 0;
};

}  // namespace gesso
