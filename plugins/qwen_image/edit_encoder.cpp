// The prompt of an Edit model is a fixed start, then each image, then the text. No id may be read, so an image's place
// follows from the lengths that these have with Qwen's tokenizer.

#include "edit_encoder.h"

#include <gesso/family_extensions.h>
#include <gesso/parts/embeddings.h>
#include <gesso/parts/qwen_vl.h>

#include "resize.h"
#include "vision_tower.h"

namespace qwen_image {

using namespace gesso;

namespace {

constexpr const char* start =
    "<|im_start|>system\nDescribe the key features of the input image (color, shape, size, texture, objects, "
    "background), then explain how the user's text instruction should alter or modify the image. Generate a new image "
    "that meets the user's requirements while maintaining consistency with the original input where appropriate."
    "<|im_end|>\n<|im_start|>user\n";
constexpr int64_t start_ids = 64;  // their rows are dropped
constexpr int64_t label_ids = 5;   // of "Picture 1: "
constexpr int64_t plus_side = 384;

/// The rows that the language model reads, with each one's time, row and column.
class Sequence {
 public:
  explicit Sequence(Tensor words) : words_(std::move(words)) {}

  void add_words(int64_t count) {
    rows_.push_back(words_.narrow(1, done_, count));
    positions_.push_back(at::arange(next_, next_ + count, words_.options().dtype(at::kDouble)).expand({3, count}));
    done_ += count;
    next_ += count;
  }

  /// `tokens` [1, D, rows, columns] take the place of as many words.
  void add_image(const Tensor& tokens) {
    const auto [rows, columns] = parts::patch_positions(tokens);
    rows_.push_back(tokens.flatten(2).mT());
    positions_.push_back(at::stack({at::zeros_like(rows), rows, columns}) + next_);
    done_ += rows.size(0);
    next_ += std::max(tokens.size(2), tokens.size(3));
  }

  /// With the words that are left.
  std::pair<Tensor, Tensor> finish() {
    add_words(words_.size(1) - done_);
    return {at::cat(rows_, 1), at::cat(positions_, 1)};
  }

 private:
  Tensor words_;
  Tensors rows_, positions_;
  int64_t done_ = 0, next_ = 0;
};

class EditEncoder final : public TextEncoder, Unpadded, SeesImages {
 public:
  EditEncoder(Edit edit, parts::QwenPart part, Tokenizer tokenizer, parts::QwenVl model, const TowerSizes& sizes)
      : plus_(edit == Edit::plus),
        part_(std::move(part)),
        tokenizer_(std::move(tokenizer)),
        embed_(std::move(model.embed)),
        read_(std::move(model.read)),
        tower_(model.tower, sizes) {}

  const void* extension(std::string_view wanted) const override {
    if (wanted == SeesImages::name) return static_cast<const SeesImages*>(this);
    return wanted == Unpadded::name ? static_cast<const Unpadded*>(this) : nullptr;
  }

  std::string folder() const override { return "text_encoder"; }
  bool trainable() const override { return false; }
  int64_t length() const override { return part_.length; }
  int64_t most_ids() const override { return start_ids + part_.length; }
  int64_t rows(const Tokens& tokens) const override { return std::ssize(tokens.ids) - start_ids; }
  int64_t row_multiple() const override { return 1; }
  Tokens tokenize(const std::string& text) const override { return tokenize_with(text, {}); }
  TensorMap encode(const Tensor& ids) const override { return encode_with(ids.clamp_min(0), {}); }

  int64_t added_ids(const std::vector<Extent>& images) const override {
    int64_t count = 0;
    for (const Extent image : images) count += ids_before_image() + tokens_of(image) + 1;
    return count;
  }

  Tokens tokenize_with(const std::string& text, const std::vector<Extent>& images) const override {
    Shape ids;
    const auto add = [&](const Shape& more) { ids.insert(ids.end(), more.begin(), more.end()); };
    add(exactly(start_ids, start));
    for (int64_t number = 1; const Extent image : images) {
      if (plus_) add(exactly(label_ids, concat("Picture ", number++, ": ")));
      const Shape marks = exactly(3, "<|vision_start|><|image_pad|><|vision_end|>");
      ids.push_back(marks[0]);
      add(Shape(tokens_of(image), marks[1]));
      ids.push_back(marks[2]);
    }
    const Shape end = tokenizer_.unpadded(part_.after, part_.length).ids;
    const Tokens words = tokenizer_.unpadded(text, part_.length - std::ssize(end));
    add(words.ids);
    add(end);
    return {.ids = std::move(ids), .cut = words.cut};
  }

  TensorMap encode_with(const Tensor& ids, const Tensors& pixels) const override {
    Tensors images;
    std::ranges::transform(pixels, std::back_inserter(images), [&](const Tensor& own) { return for_tower(own); });
    Sequence sequence(embed_(ids));
    sequence.add_words(start_ids);
    for (const Tensor& tokens : tower_(images)) {
      sequence.add_words(ids_before_image());
      sequence.add_image(tokens);
      sequence.add_words(1);
    }
    const auto [all, positions] = sequence.finish();
    return {{"text_encoder.hidden", read_(all, positions).slice(1, start_ids)}};
  }

 private:
  int64_t ids_before_image() const { return (plus_ ? label_ids : 0) + 1; }

  Shape exactly(int64_t count, const std::string& text) const {
    Shape ids = tokenizer_.bare_ids(text);
    if (std::ssize(ids) != count) {
      fail("The model's tokenizer is not Qwen2.5-VL's: it gives ", ids.size(), " tokens for a part of the template ",
           "that has ", count, ". Check model.tokenizers.");
    }
    return ids;
  }

  /// The size that the pipeline hands to the processor. The first Edit's is the one that its VAE gets.
  Extent shown_size(Extent image) const {
    if (plus_) return with_area_of(plus_side, image);
    return has_area_of(reference_side, image) ? image : with_area_of(reference_side, image);
  }

  int64_t tokens_of(Extent image) const {
    const int64_t side = tower_.token_side();
    const Extent seen = rounded_to(side, shown_size(image));
    return (seen.width / side) * (seen.height / side);
  }

  Tensor for_tower(const Tensor& pixels) const {
    const Extent shown = shown_size({pixels.size(3), pixels.size(2)});
    const Tensor levels = (127.5 * (pixels + 1)).round_().to(at::kInt);
    return bicubic(lanczos(levels, shown), rounded_to(tower_.token_side(), shown));
  }

  bool plus_;
  parts::QwenPart part_;
  Tokenizer tokenizer_;
  decltype(parts::QwenVl::embed) embed_;
  decltype(parts::QwenVl::read) read_;
  VisionTower tower_;
};

ConfigFile tower_config(const std::optional<StoredTensors>& stored, ModelFiles& files) {
  if (stored && stored->shapes.empty()) {
    fail(stored->files.at(0).string(), " has no vision tower, which Qwen-Image-Edit shows its images to. A GGUF file ",
         "never has one. Set model.llm to a file that does, such as qwen_2.5_vl_7b_fp8_scaled.safetensors.");
  }
  const std::string name = "text_encoder/config.json";
  if (const ConfigFile config = files.config(name); stored && !config.has("vision_config"))
    files.describe(name, config.dump(parts::json_object({{"vision_config", infer_tower_config(*stored)}})));
  return files.config(name).section("vision_config");
}

}  // namespace

std::unique_ptr<TextEncoder> edit_encoder(Edit edit, const parts::QwenPart& part, ModelFiles& files,
                                          const Options& options, Networks& networks) {
  parts::QwenVl model = parts::qwen_vl(files, options, networks);
  const ConfigFile config = tower_config(model.tower_tensors, files);
  const TowerSizes sizes(config);
  config.require("out_hidden_size", sizes.out, parts::qwen_width(files), "the language model");
  // The pipelines need this folder in an exported model.
  if (files.has("processor/preprocessor_config.json")) files.tokenizer("processor", {});
  const Tokenizer tokenizer = Tokenizer::byte_level(files.tokenizer("tokenizer", {part.tokenizer_on_hub}));
  return std::make_unique<EditEncoder>(edit, part, tokenizer, std::move(model), sizes);
}

}  // namespace qwen_image
