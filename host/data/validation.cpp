#include "data/validation.h"

#include <gesso/error.h>

#include <algorithm>
#include <cmath>
#include <span>
#include <unordered_map>
#include <unordered_set>

#include "files/digest.h"
#include "util/text.h"

namespace gesso {
namespace {

/// By its digest, where each validation image is measured.
using Held = std::unordered_map<std::string, const Image*>;

/// The choice goes by a digest of each name, so it holds for any seed, and mostly survives adding images. Those that
/// an earlier dataset holds out count towards it.
void choose(std::span<const Image> images, Held& held) {
  const Dataset& dataset = *images.front().dataset;
  if (dataset.holdout == 0) return;
  std::map<std::string, const Image*> ranked;
  std::unordered_set<std::string> distinct;
  int64_t taken = 0;
  for (const Image& image : images) {
    ranked[digest(image.path.lexically_relative(dataset.path).string())] = &image;
    if (distinct.insert(image.digest).second && held.contains(image.digest)) ++taken;
  }
  const auto count = static_cast<int64_t>(
      dataset.holdout < 1 ? std::ceil(dataset.holdout * static_cast<double>(distinct.size()) - 1e-9) : dataset.holdout);
  if (count >= std::ssize(distinct)) {
    fail("The holdout of ", dataset.path.string(), " takes ", count, " of its ", counted(std::ssize(distinct), "image"),
         distinct.size() < images.size() ? " (copies count once)" : "", ", which leaves none to train on. Lower it.");
  }
  for (auto next = ranked.begin(); taken < count; ++next) {
    if (held.emplace(next->second->digest, next->second).second) ++taken;
  }
}

bool is_subject(const Image& image) { return image.repeats > 0 && !image.dataset->regularize; }

}  // namespace

void choose_validation(Manifest& manifest) {
  std::vector<Image>& all = manifest.images;
  Held held;
  for (auto first = all.begin(), end = first; first != all.end(); first = end) {
    end = std::find_if(first, all.end(), [&](const Image& image) { return image.dataset != first->dataset; });
    choose({first, end}, held);
  }
  if (held.empty()) return;

  std::vector<Image> kept;
  for (const Image& image : all) {
    const auto entry = held.find(image.digest);
    if (entry == held.end()) {
      kept.push_back(image);
    } else if (const Image& measured = *entry->second; &measured == &image) {
      kept.emplace_back(image).repeats = 0;
    } else {
      manifest.excluded.push_back(
          {image.path, concat("from ", image.dataset->key, ", since ", measured.dataset->key, " holds it out",
                              measured.path == image.path ? "" : " as " + measured.path.string())});
    }
  }
  if (std::ranges::none_of(kept, is_subject)) {
    fail("The datasets share their images, and together hold out ", held.size(),
         ", which leaves none to train on. Lower data.holdout.");
  }
  all = std::move(kept);
}

}  // namespace gesso
