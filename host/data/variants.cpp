#include "data/variants.h"

#include <algorithm>
#include <set>

#include "data/markers.h"
#include "files/digest.h"
#include "util/text.h"

namespace gesso {
namespace {

std::vector<std::string> alternatives(const Image& image) {
  const CaptionRules::Lines rule = image.dataset->captions.lines;
  if (rule == CaptionRules::joined || image.caption.empty()) return {image.caption};
  std::vector<std::string> lines = split(image.caption, "\n");
  if (rule == CaptionRules::first) lines.resize(1);
  return lines;
}

bool varies(const CaptionRules& rules) { return rules.shuffle || rules.tag_dropout > 0; }

bool starts_with_words(const std::string& caption, const std::string& words) {
  return caption.starts_with(words) &&
         std::string_view(" ,.:;\n").find((caption + " ")[words.size()]) != std::string_view::npos;
}

/// A caption that marks the trigger's place, or starts with its words, does not get them twice.
std::string with_trigger(const std::string& caption, const CaptionRules& rules) {
  const std::string& trigger = rules.trigger;
  if (count_markers(caption) > 0) return with_markers_filled(caption, trigger);
  const bool has_it =
      rules.trigger_anywhere ? caption.find(trigger) != std::string::npos : starts_with_words(caption, trigger);
  return trigger.empty() || has_it ? caption : trigger + (caption.empty() ? "" : ", ") + caption;
}

std::string whole(const std::string& caption, const CaptionRules& rules) {
  return with_trigger(join(split(caption, "\n"), " "), rules);
}

std::string variant_of(const std::string& caption, const CaptionRules& rules, uint64_t variant) {
  if (!varies(rules)) return whole(caption, rules);
  const std::string text = with_trigger(caption, rules);
  const std::vector<std::string> tags = split(text, ",\n");
  const std::vector<std::string> trigger = split(rules.trigger, ",");
  const bool leads = text.starts_with(rules.trigger);
  const int64_t added = std::ssize(tags) - std::ssize(split(caption, ",\n"));
  const int64_t keep = leads ? std::max(rules.keep + added, std::ssize(trigger)) : rules.keep;
  const auto has_trigger = [&](const std::string& tag) {
    return std::ranges::any_of(trigger, [&](const std::string& part) { return tag.find(part) != std::string::npos; });
  };
  Random random(std::stoll(digest(caption).substr(0, 15), nullptr, 16), Purpose::caption,
                static_cast<int64_t>(variant));
  std::vector<std::string> kept;
  std::vector<std::string> others;
  for (const std::string& tag : tags) {
    if (std::ssize(kept) < keep) {
      kept.push_back(tag);
    } else if (random.uniform() > rules.tag_dropout || (!leads && has_trigger(tag))) {
      others.push_back(tag);
    }
  }
  if (rules.shuffle) random.shuffle(others);
  kept.insert(kept.end(), others.begin(), others.end());
  return join(kept);
}

}  // namespace

std::vector<Framing> framings_of(const Image& image, int64_t variants) {
  const Dataset& dataset = *image.dataset;
  if (image.repeats == 0) return {frame(image.original, image.bucket)};
  const int64_t sides = dataset.flip ? 2 : 1;
  const int64_t count = dataset.random_crop ? (variants + sides - 1) / sides * sides : sides;
  std::vector<Framing> framings;
  for (int64_t i = 0; i < count; ++i) {
    const double place =
        (static_cast<double>(i) + Random(0, Purpose::framing, i).uniform()) / static_cast<double>(count);
    framings.push_back(frame(image.original, image.bucket, dataset.random_crop ? place : 0.5, i % sides == 1));
  }
  return framings;
}

std::vector<std::string> captions_of(const Image& image, int64_t variants) {
  if (image.repeats == 0) return {whole_captions(image)[0]};
  const CaptionRules& rules = image.dataset->captions;
  std::set<std::string> texts;
  if (rules.dropout > 0 || image.dataset->input_dropout > 0) texts.insert("");
  for (const std::string& caption : alternatives(image)) {
    for (int64_t variant = 0; variant < (varies(rules) ? variants : 1); ++variant)
      texts.insert(variant_of(caption, rules, variant));
  }
  return {texts.begin(), texts.end()};
}

int64_t most_captions_of(const Image& image, int64_t variants) {
  return std::ssize(alternatives(image)) * (varies(image.dataset->captions) ? variants : 1);
}

std::string draw_caption(const Image& image, std::optional<int64_t> variants, Random random) {
  if (image.repeats == 0) return whole_captions(image)[0];
  const CaptionRules& rules = image.dataset->captions;
  if (random.uniform() < rules.dropout) return "";
  const std::vector<std::string> captions = alternatives(image);
  const std::string& caption = captions[random.next() % captions.size()];
  return variant_of(caption, rules, variants ? random.next() % *variants : random.next());
}

std::vector<std::string> whole_captions(const Image& image) {
  std::vector<std::string> captions = alternatives(image);
  for (std::string& caption : captions) caption = whole(caption, image.dataset->captions);
  return captions;
}

}  // namespace gesso
