#include "plan/text_rows.h"

#include <set>

#include "cache/encode_one.h"
#include "data/variants.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

constexpr int64_t most_texts = 5000;

struct Texts {
  std::set<std::string> some;
  bool whole = true;
};

Texts texts_of(const DataPlan& data) {
  const std::vector<Image>& images = data.manifest.images;
  int64_t count = 0;
  for (const Image& image : images) count += most_captions_of(image, data.variants);
  Texts texts{.whole = count <= most_texts};
  for (const auto& [name, words] : data.objective_prompts) texts.some.insert(words.value_or(""));
  for (size_t i = 0; i < images.size(); i += 1 + (count - 1) / most_texts) {
    for (std::string& text : captions_of(images[i], data.variants)) texts.some.insert(std::move(text));
  }
  return texts;
}

TextRows rows_for(const TextEncoder& encoder, const Texts& texts, const std::vector<SampleJob>& prompts) {
  TextRows found{.most_ids = texts.whole ? 0 : as_unpadded(encoder)->most_ids()};
  const auto rows = [&](const std::string& text) {
    note_progress();
    const Tokens tokens = encoder.tokenize(text);
    found.most_ids = std::max(found.most_ids, std::ssize(tokens.ids));
    return as_unpadded(encoder)->rows(tokens);
  };
  for (const std::string& text : texts.some) {
    const int64_t own = rows(text);
    found.longest = std::max(found.longest, own);
    found.mean += static_cast<double>(own) / static_cast<double>(texts.some.size());
  }
  if (!texts.whole) found.longest = encoder.length();
  for (const SampleJob& job : prompts)
    found.longest_prompt = std::max({found.longest_prompt, rows(job.text), rows(job.negative.value_or(""))});
  return found;
}

/// The images of one text, and the ids that they add to it.
struct Seen {
  std::vector<Size> images;
  int64_t ids = 0;
};

Seen most_seen(const SeesImages& encoder, const std::set<std::vector<Size>>& all) {
  Seen most;
  for (const std::vector<Size>& sizes : all) {
    const int64_t ids = sizes.empty() ? 0 : encoder.added_ids(extents_of(sizes));
    if (ids > most.ids) most = {sizes, ids};
  }
  return most;
}

void add_images(TextRows& rows, const SeesImages& encoder, const DataPlan& data) {
  std::set<std::vector<Size>> of_captions;
  std::set<std::vector<Size>> of_prompts;
  for (const Image& image : data.manifest.images) of_captions.insert(image.input_sizes());
  for (const SampleJob& job : data.prompts) of_prompts.insert(sizes_of(job.images));
  const Seen caption = most_seen(encoder, of_captions);
  const Seen prompt = most_seen(encoder, of_prompts);
  const Seen& most = prompt.ids > caption.ids ? prompt : caption;
  rows.longest += caption.ids;
  rows.mean += static_cast<double>(caption.ids);
  rows.longest_prompt += prompt.ids;
  rows.most_ids += most.ids;
  rows.images = most.images;
}

}  // namespace

std::map<std::string, TextRows> count_text_rows(const DataPlan& data, const Model& model) {
  std::map<std::string, TextRows> all;
  for (const TextEncoder* encoder : model.text_encoders()) {
    if (as_unpadded(*encoder) == nullptr) continue;
    try {
      all[encoder->folder()] = rows_for(*encoder, texts_of(data), data.prompts);
    } catch (const Error&) {  // `check_files` reports it to the commands that need the tokenizer
      all[encoder->folder()] = {encoder->length(), encoder->length(), as_unpadded(*encoder)->most_ids(),
                                static_cast<double>(encoder->length())};
    }
    if (const SeesImages* seeing = as_seeing(*encoder)) add_images(all[encoder->folder()], *seeing, data);
  }
  return all;
}

}  // namespace gesso
