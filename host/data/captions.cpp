#include "data/captions.h"

#include "files/digest.h"
#include "util/random.h"
#include "util/text.h"

namespace gesso {

std::string caption_variant(const std::string& caption, const CaptionRules& rules, int64_t variant) {
  if (!rules.shuffle) return caption;
  std::vector<std::string> kept;
  std::vector<std::string> shuffled;
  std::istringstream text(caption);
  for (std::string tag; std::getline(text, tag, ',');) {
    if (!trim(tag).empty()) (std::ssize(kept) < rules.keep ? kept : shuffled).emplace_back(trim(tag));
  }
  Random(std::stoll(digest(caption).substr(0, 15), nullptr, 16), Purpose::caption, variant).shuffle(shuffled);
  kept.insert(kept.end(), shuffled.begin(), shuffled.end());
  return join(kept);
}

}  // namespace gesso
