#include "data/duplicates.h"

#include <gesso/error.h>
#include <gesso/log.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <unordered_map>

#include "data/fingerprint.h"
#include "data/in_parallel.h"
#include "files/atomic_write.h"
#include "files/digest.h"
#include "files/mapped_file.h"

namespace gesso {
namespace {

constexpr size_t digest_size = 32;

/// By the digests of the images. Nothing for one that cannot be decoded.
using Fingerprints = std::unordered_map<std::string, std::optional<Fingerprint>>;

/// The file has a digest of the rest, and then each image's digest and fingerprint.
void recall(const fs::path& file, Fingerprints& prints) {
  std::error_code absent;
  if (!fs::is_regular_file(file, absent)) return;
  const MappedFile mapped(file);
  std::string_view rest = mapped.bytes().substr(std::min(digest_size, mapped.bytes().size()));
  if (!mapped.bytes().starts_with(digest(rest))) return;
  for (constexpr size_t each = digest_size + sizeof(Fingerprint); rest.size() >= each; rest.remove_prefix(each)) {
    if (const auto entry = prints.find(std::string(rest.substr(0, digest_size))); entry != prints.end())
      std::memcpy(&entry->second.emplace(Fingerprint()), &rest[digest_size], sizeof(Fingerprint));
  }
}

void remember(const fs::path& file, const Fingerprints& prints) {
  std::string bytes;
  for (const auto& [key, print] : prints) {
    if (print) bytes.append(key).append(reinterpret_cast<const char*>(&*print), sizeof(Fingerprint));
  }
  try {
    write_file(file, digest(bytes) + bytes);
  } catch (const Error& error) {
    log::warn(concat("The images will have to be compared again next time. ", error.what()));
  }
}

/// Of images that all differ.
Fingerprints fingerprints_of(std::vector<const Image*> images, const fs::path& file) {
  Fingerprints prints;
  for (const Image* image : images) prints[image->digest];
  recall(file, prints);
  std::erase_if(images, [&](const Image* image) { return prints.at(image->digest).has_value(); });
  const auto take = [&](size_t i) {
    const Image& image = *images[i];
    try {
      const MappedFile contents(image.path);
      if (digest(contents.bytes()) != image.digest) fail("it has just changed");
      prints.at(image.digest) = fingerprint_of(contents.bytes(), image.original);
    } catch (const Error& error) {
      log::warn(concat(image.path.string(), " is not compared with the others: ", error.what()));
    }
  };
  work_in_parallel("Comparing images", images.size(), take, [&] { remember(file, prints); });
  return prints;
}

/// Locality-sensitive hashing, so that not every pair is compared. A key says on which side of some random planes the
/// detail lies, and fingerprints that are alike very probably agree in one of their keys.
class Originals {
 public:
  Originals() : planes_(keys * bits), by_key_(keys << bits) {
    std::mt19937 random(0);  // NOLINT: the same planes each time
    for (Detail& plane : planes_)
      std::ranges::generate(plane, [&] { return static_cast<int16_t>(random() % 201) - 100; });
  }

  /// The first that is like it. If none is, it becomes one of them, and is returned.
  size_t match(size_t image, const Fingerprint& print) {
    std::array<size_t, keys> own{};
    size_t best = known_.size();
    for (size_t i = 0; i < keys; ++i) {
      own[i] = key(i, print.detail);
      for (const size_t other : by_key_[own[i]]) {
        if (other >= best || std::exchange(known_[other].last_asked, image) == image) continue;
        if (are_alike(print, *known_[other].print)) best = other;
      }
    }
    if (best == known_.size()) {
      for (const size_t one : own) by_key_[one].push_back(best);
      known_.push_back({.image = image, .last_asked = image, .print = &print});
    }
    return known_[best].image;
  }

 private:
  using Detail = decltype(Fingerprint::detail);
  static constexpr size_t keys = 32, bits = 14;

  struct Known {
    size_t image = 0, last_asked = 0;
    const Fingerprint* print = nullptr;
  };

  size_t key(size_t number, const Detail& detail) const {
    size_t found = number;
    for (size_t bit = 0; bit < bits; ++bit) {
      const Detail& plane = planes_[number * bits + bit];
      found = 2 * found + (std::inner_product(plane.begin(), plane.end(), detail.begin(), 0) > 0 ? 1 : 0);
    }
    return found;
  }

  std::vector<Detail> planes_;
  std::vector<std::vector<size_t>> by_key_;
  std::vector<Known> known_;
};

std::vector<size_t> best_first(const std::vector<const Image*>& images) {
  std::vector<std::array<int64_t, 3>> ranks;
  for (const Image* image : images) {
    std::error_code gone;
    ranks.push_back({image->original.area(), static_cast<int64_t>(fs::file_size(image->path, gone)),
                     -std::ssize(image->path.native())});
  }
  std::vector<size_t> order(images.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](size_t one, size_t other) { return ranks[one] > ranks[other]; });
  return order;
}

}  // namespace

std::vector<Duplicate> find_duplicates(const std::vector<const Image*>& images, const fs::path& cache_folder) {
  std::vector<Duplicate> found(images.size());
  if (images.size() < 2) return found;
  const std::vector<size_t> order = best_first(images);
  std::unordered_map<std::string_view, const Image*> by_digest;
  std::vector<const Image*> distinct;
  for (const size_t i : order) {
    const auto [entry, is_new] = by_digest.emplace(images[i]->digest, images[i]);
    is_new ? distinct.push_back(images[i]) : void(found[i] = {.original = entry->second, .exact = true});
  }

  const std::string name = concat(fs::canonical(images[0]->dataset->path).string(), " ", fingerprint_version);
  const Fingerprints prints = fingerprints_of(std::move(distinct), cache_folder / "v1/fingerprints" / digest(name));
  Originals originals;
  for (const size_t i : order) {
    const std::optional<Fingerprint>& print = prints.at(images[i]->digest);
    if (found[i].exact || !print) continue;
    if (const size_t original = originals.match(i, *print); original != i) found[i].original = images[original];
  }
  return found;
}

}  // namespace gesso
