#include "plan/text_rows.h"

#include <set>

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
  }
  return all;
}

}  // namespace gesso
