#include "trainables/adapter_file.h"

#include "config/components.h"
#include "config/schema.h"
#include "files/changes.h"
#include "trainables/adapter_keys.h"
#include "util/text.h"

namespace gesso {
namespace {

/// With those of changes to whole weights, which the host reads itself.
std::map<std::string, std::string> suffixes_of(const AdapterKinds& kinds) {
  std::map<std::string, std::string> all{
      {"alpha", "alpha"}, {"diff", "diff"}, {"w_norm", "diff"}, {"diff_b", "diff_b"}, {"b_norm", "diff_b"}};
  for (const auto& [name, kind] : kinds) all.merge(kind->suffixes());
  return all;
}

/// Filters become matrices. Some trainers save a linear layer's as 1x1 convolutions too.
Tensor flattened(const Tensor& stored) { return stored.dim() == 4 ? stored.flatten(1) : stored; }

Safetensors watched(const fs::path& path) {
  watch_same_file(path);
  return Safetensors(path);
}

}  // namespace

AdapterFile::AdapterFile(const fs::path& path, AdapterKinds kinds)
    : path_(path), contents_(watched(path)), peft_(path, contents_.metadata()), kinds_(std::move(kinds)) {
  std::map<std::pair<std::string, bool>, size_t> places;  // diffusers' export in kohya's form spells a stem in two ways
  const auto suffixes = suffixes_of(kinds_);
  for (const auto& [key, tensor] : contents_.tensors()) {
    const auto [stem, suffix] = split_key(key, suffixes);
    if (const bool of_embedding = key.starts_with("bundle_emb."); of_embedding || suffix.empty()) {
      (of_embedding ? embeddings_ : unknown_).push_back(key);
      continue;
    }
    const bool of_bias = suffix == "diff_b";
    const auto [place, is_new] = places.try_emplace({underscored(stem), of_bias}, entries_.size());
    if (is_new) entries_.push_back({.stem = stem, .of_bias = of_bias});
    if (!entries_[place->second].keys.emplace(suffix, key).second) unknown_.push_back(key);
  }
}

Tensor AdapterFile::copy_of(const std::string& key) const {
  const Tensor& stored = contents_.tensors().at(key);
  Tensor copy = at::empty(stored.sizes());
  copy_from_file(copy, stored);
  return copy;
}

Tensor AdapterFile::values(const std::string& key) const {
  Tensor copy = copy_of(key);
  if (!std::isfinite(copy.sum().item<double>()))
    fail(path_, ": ", key, " holds NaN or infinity. The file is damaged, or its training failed. Use another.");
  return copy;
}

int64_t AdapterFile::rows_in(const Entry& entry) const {
  TensorMap views;
  for (const auto& [suffix, key] : entry.keys) views[suffix] = flattened(contents_.tensors().at(key));
  const auto whole = views.find(entry.difference());
  int64_t rows = whole != views.end() && whole->second.dim() > 0 ? whole->second.size(0) : 0;
  for (const auto& [name, kind] : kinds_) rows = std::max(rows, kind->rows_in(views));
  return rows;
}

StoredUpdate AdapterFile::read(const Entry& entry, const RowSpan& rows,
                               const std::optional<std::string>& folder) const {
  StoredUpdate update{.name = concat(path_, ": ", entry.stem), .rows = rows};
  for (const auto& [suffix, key] : entry.keys)
    update.tensors[suffix] = flattened(suffix == "alpha" ? copy_of(key) : values(key));
  peft_.apply(update, entry.stem, folder ? *folder : peft_.folder_of(entry.stem));
  return update;
}

std::shared_ptr<AttachedAdapter> AdapterFile::adapter_of(const AdapterSite& site, std::vector<StoredUpdate>& updates,
                                                         double strength) const {
  for (const auto& [name, kind] : kinds_) {
    if (site.window && !kind->traits(default_options(*kind, "adapter")).takes_convolutions) continue;
    if (auto own = kind->read(site, updates))
      return std::make_shared<AttachedAdapter>(name, std::move(own), site, strength);
  }
  return nullptr;
}

void AdapterFile::refuse_unread_kinds() const {
  for (const std::string& key : unknown_) {
    for (const auto& [marker, what] : known_components().at("unread_keys").items()) {
      if (key.find(marker) != std::string::npos) refuse(what, key);
    }
  }
}

void AdapterFile::refuse(const std::string& what, const std::string& key) const {
  fail(path_, " is ", what, " (see ", key, "), which Gesso does not read. ", way_out(), ".");
}

std::string AdapterFile::way_out() const {
  std::vector<std::string> names;
  names.reserve(kinds_.size());
  for (const auto& [name, kind] : kinds_) names.push_back(name);
  return concat("Use an adapter of a kind that a plugin reads (", join(names), ")");
}

}  // namespace gesso
