#include "model/unpadded_text.h"

#include <ATen/ceil_div.h>

namespace gesso {
namespace {

Tensor with_rows(const Tensor& x, int64_t rows) {
  if (x.size(1) == rows) return x;
  Shape shape = x.sizes().vec();
  shape[1] = rows;
  Tensor all = x.new_zeros(shape);
  all.narrow(1, 0, x.size(1)).copy_(x);
  return all;
}

}  // namespace

std::vector<TensorMap> encode_texts(const TextEncoder& encoder, const std::vector<Tokens>& texts, at::Device device,
                                    const Tensors& pixels) {
  size_t longest = 0;
  for (const Tokens& text : texts) longest = std::max(longest, text.ids.size());
  Shape ids;
  for (const Tokens& text : texts) {
    ids.insert(ids.end(), text.ids.begin(), text.ids.end());
    ids.insert(ids.end(), longest - text.ids.size(), -1);
  }
  const Unpadded* unpadded = as_unpadded(encoder);
  std::vector<TensorMap> each(texts.size());
  const Tensor rows = at::tensor(ids).view({std::ssize(texts), -1}).to(device);
  for (const auto& [name, all] :
       pixels.empty() ? encoder.encode(rows) : as_seeing(encoder)->encode_with(rows, pixels)) {
    for (int64_t i = 0; i < std::ssize(texts); ++i) {
      const Tensor own = all.narrow(0, i, 1);
      each[i][name] = unpadded != nullptr ? own.narrow(1, 0, unpadded->rows(texts[i])) : own;
    }
  }
  return each;
}

TensorMap with_rows_filled(const TextEncoder& encoder, TensorMap outputs) {
  if (const Unpadded* unpadded = as_unpadded(encoder)) {
    for (auto& [name, x] : outputs) x = with_rows(x, at::round_up(x.size(1), unpadded->row_multiple()));
  }
  return outputs;
}

void pad_to_longest(const TextEncoder& encoder, std::map<std::string, Tensors>& parts) {
  if (as_unpadded(encoder) == nullptr) return;
  Shape lengths;
  for (auto& [name, tensors] : parts) {
    if (!is_output_of(encoder.folder(), name)) continue;
    lengths.clear();
    for (const Tensor& x : tensors) lengths.push_back(x.size(1));
    for (Tensor& x : tensors) x = with_rows(x, std::ranges::max(lengths));
  }
  if (lengths.empty() || std::ranges::min(lengths) == std::ranges::max(lengths)) return;
  for (const int64_t length : lengths)
    parts[encoder.folder() + ".mask"].push_back(with_rows(at::ones({1, length}, at::kBool), std::ranges::max(lengths)));
}

}  // namespace gesso
