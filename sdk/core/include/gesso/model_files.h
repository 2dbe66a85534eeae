#pragma once

#include <gesso/api.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace gesso {

/// A JSON config file of a model. A key that is null counts as absent. An absent key without a fallback, or a value
/// of another type, is an `Error` that names the file and the key.
class GESSO_API ConfigFile {
 public:
  explicit ConfigFile(const std::filesystem::path& file);

  bool has(const std::string& key) const;
  bool flag(const std::string& key, bool fallback) const;
  double number(const std::string& key, std::optional<double> fallback = {}) const;
  int64_t integer(const std::string& key, std::optional<int64_t> fallback = {}) const;
  /// An integer that must be positive.
  int64_t size(const std::string& key, std::optional<int64_t> fallback = {}) const;
  std::vector<int64_t> sizes(const std::string& key, const std::vector<int64_t>& fallback = {}) const;
  std::string text(const std::string& key, const std::optional<std::string>& fallback = {}) const;
  /// The object under `key`, which is empty if the key is absent.
  ConfigFile section(const std::string& key) const;

  /// Throws an `Error` saying that the value of `key` cannot be used, and what was expected.
  [[noreturn]] void reject(const std::string& key, const std::string& expected) const;

 private:
  struct State;
  explicit ConfigFile(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

/// What `model.path` points to. Families read configs and tokenizers through it; the host reads the weights.
class GESSO_API ModelFiles {
 public:
  explicit ModelFiles(std::filesystem::path root) : root_(std::move(root)) {}

  std::filesystem::path path(const std::string& name) const { return root_ / name; }
  bool has(const std::string& name) const { return std::filesystem::exists(path(name)); }
  ConfigFile config(const std::string& name) const { return ConfigFile(path(name)); }

 private:
  std::filesystem::path root_;
};

}  // namespace gesso
