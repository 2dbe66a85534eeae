#include "data/holdout.h"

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

/// By its digest, where each held-out picture is measured.
using Held = std::unordered_map<std::string, const Picture*>;

/// The choice goes by a digest of each name, so it holds for any seed, and mostly survives adding pictures. Those that
/// an earlier dataset holds out count towards it.
void choose(std::span<const Picture> pictures, Held& held) {
  const Dataset& dataset = *pictures.front().dataset;
  if (dataset.holdout == 0) return;
  std::map<std::string, const Picture*> ranked;
  std::unordered_set<std::string> distinct;
  int64_t taken = 0;
  for (const Picture& picture : pictures) {
    ranked[digest(picture.path.lexically_relative(dataset.path).string())] = &picture;
    if (distinct.insert(picture.digest).second && held.contains(picture.digest)) ++taken;
  }
  const auto count = static_cast<int64_t>(
      dataset.holdout < 1 ? std::ceil(dataset.holdout * static_cast<double>(distinct.size()) - 1e-9) : dataset.holdout);
  if (count >= std::ssize(distinct)) {
    fail("The holdout of ", dataset.path.string(), " takes ", count, " of its ",
         counted(std::ssize(distinct), "picture"), distinct.size() < pictures.size() ? " (copies count once)" : "",
         ", which leaves none to train on. Lower it.");
  }
  for (auto next = ranked.begin(); taken < count; ++next) {
    if (held.emplace(next->second->digest, next->second).second) ++taken;
  }
}

bool is_subject(const Picture& picture) { return picture.repeats > 0 && !picture.dataset->regularize; }

}  // namespace

void hold_out(Manifest& manifest) {
  std::vector<Picture>& all = manifest.pictures;
  Held held;
  for (auto first = all.begin(), end = first; first != all.end(); first = end) {
    end = std::find_if(first, all.end(), [&](const Picture& picture) { return picture.dataset != first->dataset; });
    choose({first, end}, held);
  }
  if (held.empty()) return;

  std::vector<Picture> kept;
  for (const Picture& picture : all) {
    const auto entry = held.find(picture.digest);
    if (entry == held.end()) {
      kept.push_back(picture);
    } else if (const Picture& measured = *entry->second; &measured == &picture) {
      kept.emplace_back(picture).repeats = 0;
    } else {
      manifest.excluded.push_back(
          {picture.path, concat("from ", picture.dataset->key, ", since ", measured.dataset->key, " holds it out",
                                measured.path == picture.path ? "" : " as " + measured.path.string())});
    }
  }
  if (std::ranges::none_of(kept, is_subject)) {
    fail("The datasets share their pictures, and together hold out ", held.size(),
         ", which leaves none to train on. Lower data.holdout.");
  }
  all = std::move(kept);
}

}  // namespace gesso
