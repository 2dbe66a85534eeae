#pragma once

#include <algorithm>
#include <set>

#include "data/order.h"
#include "data/views.h"

namespace gesso {

/// A prompt with every "auto" decided, and checked against the model.
struct SampleJob {
  std::string text;
  std::optional<std::string> negative;
  Size size;
  int64_t seed = 0, steps = 0;
  double guidance = 0;
  std::string sampler;
  std::vector<InputImage> images;
};

/// How many rows an encoder that pads nothing gives.
struct TextRows {
  int64_t longest = 0, longest_prompt = 0;  ///< of the captions, and of the sample prompts
  int64_t most_ids = 0;                     ///< that it reads for one of those
  double mean = 0;                          ///< of the captions
  std::vector<Size> images;                 ///< those of one text that add most to its ids, if it sees any
};

/// Which images and texts a run uses, and in which order.
struct DataPlan {
  Manifest manifest;
  Order order;
  int64_t global_batch = 1, seed = 0;
  int64_t variants = 1;     ///< of each image's crop and each caption's wording
  bool caches_text = true;  ///< not if every text encoder is trained
  std::vector<SampleJob> prompts;
  std::map<std::string, TextRows> text_rows;  ///< by the encoders' folders
  InputRules::Use input_use = InputRules::none;
  bool text_sees_images = false;
  /// The objective's, by its names for them. Nothing stands for zeros in place of the encoders' outputs.
  std::map<std::string, std::optional<std::string>> objective_prompts;

  Text text(std::string words, const std::vector<InputImage>& inputs) const {
    return {std::move(words), text_sees_images ? inputs : std::vector<InputImage>()};
  }
  std::vector<View> views(const Image& image) const { return views_of(image, input_use, variants); }
  const Image& image(const Draw& draw) const { return manifest.images[draw.image]; }

  /// At the most: a step ends with its epoch.
  int64_t images_per_step() const { return std::min(global_batch, order.samples()); }
  int64_t validation_images() const { return std::ranges::count(manifest.images, 0, &Image::repeats); }

  /// The number of buckets, as the sizes of input images divide them.
  size_t batch_shapes() const {
    std::set<std::pair<Size, std::vector<Size>>> all;
    for (const Image& one : manifest.images) {
      if (one.repeats > 0) all.emplace(one.bucket, one.input_sizes());
    }
    return all.size();
  }

  /// The number of samples in each bucket, repeats included.
  std::map<Size, int64_t> buckets() const {
    std::map<Size, int64_t> counts;
    for (const Image& one : manifest.images) {
      if (one.repeats > 0) counts[one.bucket] += one.repeats;
    }
    return counts;
  }
};

}  // namespace gesso
