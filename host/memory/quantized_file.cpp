#include "memory/quantized_file.h"

#include <gesso/log.h>
#include <gesso/runtime/on_host.h>

#include "files/changes.h"
#include "model/disk_cache.h"
#include "model/layouts.h"
#include "util/progress.h"
#include "util/signals.h"

namespace gesso {
namespace {

constexpr std::array format_names{"none", "int8", "fp8", "nf4", "int8-rotated"};

/// A matrix is one run of bytes, the scales and then the codes, so that it is quantised once as the file is written.
struct Run {
  Run(const Shape& shape, Format format) : like(empty_quantized(shape, format, at::kMeta)) {}

  int64_t scale_bytes() const { return static_cast<int64_t>(like.scales.nbytes()); }
  int64_t bytes() const { return (scale_bytes() + like.values.numel() + 7) / 8 * 8; }

  Stored views(const Tensor& packed) const {
    return {.values = packed.narrow(0, scale_bytes(), like.values.numel())
                          .view(like.values.scalar_type())
                          .view(like.values.sizes()),
            .scales = packed.narrow(0, 0, scale_bytes()).view(at::kFloat).view(like.scales.sizes())};
  }

  Stored like;
};

void quantize_from(const FileTensor& tensor, Format format, const Stored& into) {
  tensor.for_rows([&](int64_t row, const Tensor& values) {
    quantize(values, format, {into.values.narrow(0, row, values.size(0)), into.scales.narrow(0, row, values.size(0))});
  });
}

void write_quantized(const fs::path& file, const OpenedModel& opened, const Network& network, Format format) {
  const auto files = opened.tensors(network);
  Progress progress(
      "Quantising to " + name_of(format), 0,
      std::ranges::count_if(network.weights, [&](const auto& weight) { return is_quantized_in(*weight, format); }));
  LazyTensors tensors;
  for (const auto& weight : network.weights) {
    if (!is_quantized_in(*weight, format)) continue;
    const Run run(weight->shape, format);
    tensors[weight->stored[0].name] = {.shape = {run.bytes()}, .type = at::kByte, .make = [&, run, weight] {
                                         stop_if_requested();
                                         Tensor packed = at::zeros({run.bytes()}, at::kByte);
                                         const Stored whole = run.views(packed);
                                         const TensorMap scales = parts_of(*weight, whole.scales);
                                         for (const auto& [name, codes] : parts_of(*weight, whole.values)) {
                                           quantize_from(files.at(name), format, {codes, scales.at(name)});
                                         }
                                         progress.advance();
                                         return packed;
                                       }};
  }
  write_safetensors(file, tensors);
}

}  // namespace

std::map<std::string, Stored> open_quantized(const OpenedModel& opened, const Network& network, Format format,
                                             const fs::path& cache_folder) {
  const OnHost host;
  const DiskCache cache(cache_folder);
  const fs::path file = cache.file(concat(cache.identity(opened, network), "-", name_of(format)));
  if (!cache.is_sealed(file)) {
    write_quantized(file, opened, network, format);
    cache.seal(file);
  }
  watch_file(file);
  const TensorMap packed = Safetensors(file).tensors();
  std::map<std::string, Stored> found;
  for (const auto& weight : network.weights) {
    if (is_quantized_in(*weight, format))
      found[weight->stored[0].name] = Run(weight->shape, format).views(packed.at(weight->stored[0].name));
  }
  return found;
}

Format format_named(const std::string& name) {
  return static_cast<Format>(std::ranges::find(format_names, name) - format_names.begin());
}

std::string name_of(Format format) { return format_names.at(static_cast<size_t>(format)); }

}  // namespace gesso
