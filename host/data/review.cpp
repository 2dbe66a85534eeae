#include "data/review.h"

#include <unordered_map>

#include "data/duplicates.h"
#include "data/input_rules.h"
#include "data/variants.h"
#include "util/text.h"

namespace gesso {
namespace {

/// Several resolutions, and several datasets, may have one file.
std::vector<Review::Entry> each_file_once(std::vector<Image> images) {
  std::vector<Review::Entry> entries;
  std::unordered_map<std::string, size_t> places;
  for (Image& image : images) {
    if (image.lower_resolution) continue;
    const auto [place, is_new] = places.emplace(image.path, entries.size());
    if (is_new) entries.emplace_back();
    if (Image& kept = entries[place->second].image; image.bucket.area() > kept.bucket.area()) kept = std::move(image);
  }
  return entries;
}

}  // namespace

Json problems_json(const std::vector<Problem>& problems) {
  Json all = Json::array();
  for (const Problem& problem : problems) {
    Json& own = all.emplace_back(Json{{"kind", Problem::names.at(problem.kind)}});
    if (!problem.detail.empty()) own["detail"] = problem.detail;
    if (!problem.original.empty()) own["original"] = problem.original.string();
  }
  return all;
}

CaptionCheck::CaptionCheck(const OpenedModel& opened) {
  for (const TextEncoder* encoder : opened.model().text_encoders()) {
    try {
      encoder->tokenize("");
      encoders_.push_back(encoder);
    } catch (const Error& error) {
      warning_ = concat("Cut captions may be missed. ", error.what());
    }
  }
}

std::vector<Problem> CaptionCheck::problems(const Image& image) const {
  if (!image.has_caption) return {{.kind = Problem::no_caption}};
  if (image.caption.empty()) return {{.kind = Problem::no_caption, .detail = "its caption is empty"}};
  const std::vector<std::string> captions = whole_captions(image);
  std::vector<std::string> cutting;
  for (const TextEncoder* encoder : encoders_) {
    if (std::ranges::any_of(captions, [&](const std::string& words) { return encoder->tokenize(words).cut; }))
      cutting.push_back(concat(encoder->folder(), " reads ", encoder->length(), " tokens"));
  }
  if (cutting.empty()) return {};
  return {{.kind = Problem::cut_caption, .detail = join(cutting)}};
}

Dataset without_stops(Dataset dataset) {
  dataset.excludes_damaged = true;
  if (std::string& missing = dataset.caption_files.missing; missing.empty() || missing == "stop") missing = "empty";
  return dataset;
}

Review review_datasets(const Config& config, const OpenedModel& opened) {
  std::vector<Dataset> datasets;
  std::ranges::transform(config.data, std::back_inserter(datasets), without_stops);
  Manifest manifest = scan_datasets(datasets, scan_settings(config, opened));
  const CaptionCheck captions(opened);
  Review review{.images = each_file_once(std::move(manifest.images)),
                .excluded = std::move(manifest.excluded),
                .warning = captions.warning()};

  std::vector<const Image*> images;
  std::ranges::transform(review.images, std::back_inserter(images), [](const auto& entry) { return &entry.image; });
  const std::vector<Duplicate> duplicates = find_duplicates(images, config.cache_dir);
  for (size_t i = 0; auto& [image, problems] : review.images) {
    problems = captions.problems(image);
    if (const Size scaled = frame(image.original, image.bucket).scaled; scaled.area() > image.original.area())
      problems.push_back({.kind = Problem::too_small, .detail = concat(image.original, " is enlarged to ", scaled)});
    if (const auto& [original, exact] = duplicates[i++]; original != nullptr)
      problems.push_back({.kind = exact ? Problem::duplicate : Problem::near_duplicate, .original = original->path});
  }
  return review;
}

}  // namespace gesso
