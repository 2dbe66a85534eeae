#pragma once

#include "data/buckets.h"
#include "data/manifest.h"
#include "util/random.h"

/// The forms that an image and its caption take in training. So that they can be cached, there are only `variants`
/// random ones, which are the same for every seed.
namespace gesso {

/// The centre, or random crops that are spread over the margin; with flips, as many mirrored as not.
std::vector<Framing> framings_of(const Image& image, int64_t variants);

/// All texts that `draw_caption` can give.
std::vector<std::string> captions_of(const Image& image, int64_t variants);

/// How many that can be, without making them.
int64_t most_captions_of(const Image& image, int64_t variants);

/// Without `variants`, every draw is shuffled afresh.
std::string draw_caption(const Image& image, std::optional<int64_t> variants, Random random);

/// With the trigger, and nothing shuffled or dropped. There are several if its lines are alternatives.
std::vector<std::string> whole_captions(const Image& image);

}  // namespace gesso
