#include "plan/tracer.h"

#include <ATen/ceil_div.h>
#include <gesso/runtime/on_host.h>

#include "cache/encode_one.h"
#include "cache/encoding.h"
#include "memory/gpu_allocator.h"
#include "memory/tiles.h"

namespace gesso {
namespace {

/// A kernel that fails here will fail its trial too, so the trace follows the version that will run in its place.
std::vector<Kernel> yielding_on_failure(std::vector<Kernel> kernels) {
  for (Kernel& kernel : kernels) {
    kernel.fast = [fast = kernel.fast](const void* op) {
      try {
        return fast(op);
      } catch (const std::exception& error) {
        fast_path::forbid_fallback("a kernel fails in the plan's trace with " + first_line(error));
        return Tensor();
      }
    };
  }
  return kernels;
}

std::shared_ptr<AllocatorModel> allocator_for(const Plan& plan) {
  return plan.execution.on_gpu() ? std::make_shared<AllocatorModel>(gpu_allocator::expands()) : nullptr;
}

TracedGpu traced_on(const std::shared_ptr<AllocatorModel>& allocator, const Plan& plan) {
  if (!allocator) return {};
  return {.allocate =
              [allocator](int64_t bytes) {
                return std::shared_ptr<void>(
                    nullptr, [allocator, block = allocator->take(bytes)](void*) { allocator->give_back(block); });
              },
          .deterministic = plan.execution.deterministic};
}

}  // namespace

int64_t bytes_of_all(const TensorMap& tensors) {
  int64_t total = 0;
  for (const auto& [name, tensor] : tensors) total += static_cast<int64_t>(tensor.nbytes());
  return total;
}

TensorMap ShapeSource::latents(const Image& /*image*/, const Framing& /*framing*/) const {
  const Tensor empty = at::empty(shapes_.latents, at::kMeta);
  return {{"mean", empty}, {"deviation", empty}};
}

TensorMap ShapeSource::input(const InputImage& input) const {
  const OnHost host;
  const auto [width, height] = input.framing.bucket;
  const auto bytes = at::device(at::kMeta).dtype(at::kByte);
  if (input.as_pixels) return {{"pixels", at::empty({1, 3, height, width}, bytes)}};
  const int64_t reduction = shapes_.bucket.height / shapes_.latents[2];
  const Tensor empty = at::empty({1, shapes_.latents[1], height / reduction, width / reduction}, at::kMeta);
  TensorMap tensors{{"mean", empty}, {"deviation", empty}};
  if (input.is_masked()) tensors["mask"] = at::empty({1, 1, height, width}, bytes);
  return tensors;
}

TensorMap ShapeSource::text(const Text& /*text*/) const {
  const OnHost host;
  TensorMap tensors;
  for (const auto& [name, described] : shapes_.text)
    tensors[name] = at::empty(described.first, at::device(at::kMeta).dtype(described.second));
  return tensors;
}

Tracer::Tracer(const Plan& plan, const OpenedModel& opened)
    : plan_(plan),
      opened_(opened),
      model_(opened.model()),
      world_(Place{.ranks = plan.execution.place.ranks}),
      kernels_(yielding_on_failure(
          plan.execution.strategy.component->kernels(plan.execution.platform(), plan.execution.strategy.options))),
      allocator_(allocator_for(plan)),
      trace_(traced_on(allocator_, plan)) {}

void Tracer::restart(int64_t margin_percent) {
  margin_percent_ = margin_percent;
  trace_.restart();
  if (!allocator_) return;
  allocator_->release_unused();
  held_at_start_ = allocator_->held_bytes();
}

Phase Tracer::peak(Phase known) const {
  known.device.activations = trace_.peak_bytes() - known.device.tensors();
  known.host.activations = trace_.peak_host_bytes() - known.host.tensors();
  if (allocator_) known.device.overhead = overhead(known.device, allocator_->held_bytes());
  return known;
}

int64_t Tracer::overhead(const Split& split, int64_t held) const {
  const int64_t margin = (held - held_at_start_) * margin_percent_ / 100 + two_pages;
  return held - split.tensors() + margin + cublas_bytes();
}

int64_t Tracer::cublas_bytes() const {
  const int capability = plan_.execution.platform().capability;
  return int64_t{capability > 0 && capability < 90 ? 2 * 10 : 2 * 34} << 20;
}

std::pair<const Image*, int64_t> Tracer::fullest_micro_batch(int64_t micro_batch) const {
  std::map<std::pair<Size, std::vector<Size>>, std::pair<const Image*, int64_t>> alike;
  for (const Image& image : plan_.data.manifest.images) {
    if (image.repeats == 0) continue;
    int64_t& count = alike.try_emplace({image.bucket, image.input_sizes()}, &image, 0).first->second.second;
    count = std::min({micro_batch, plan_.images_per_rank(), count + image.repeats});
  }
  const auto pixels = [](const auto& entry) { return entry.second.first->pixels() * entry.second.second; };
  return std::ranges::max_element(alike, {}, pixels)->second;
}

Tensor Tracer::ids(const TextEncoder& encoder, int64_t count) const {
  const int64_t length =
      as_unpadded(encoder) != nullptr ? plan_.data.text_rows.at(encoder.folder()).most_ids : encoder.length();
  return at::empty({count, length}, at::device(at::kMeta).dtype(at::kLong));
}

EncodedShapes Tracer::with_text_rows(EncodedShapes shapes, int64_t TextRows::* which) const {
  for (const TextEncoder* encoder : model_.text_encoders()) {
    for (auto& [name, described] : shapes.text) {
      if (as_unpadded(*encoder) == nullptr || !is_output_of(encoder->folder(), name)) continue;
      described.first[1] =
          at::round_up(plan_.data.text_rows.at(encoder->folder()).*which, as_unpadded(*encoder)->row_multiple());
    }
  }
  return shapes;
}

TensorMap Tracer::encode_text(const TextEncoder& encoder, int64_t count) {
  const at::NoGradGuard no_grad;
  as_seeing(encoder) != nullptr ? restart(margin_for_varied_sizes) : restart();
  const auto loaded = load_encoder(opened_, encoder, encoder_placement(plan_.execution, Role::text_encoder, at::kMeta));
  weight_bytes_ = trace_.live_bytes();
  if (as_seeing(encoder) == nullptr) return encoder.encode(ids(encoder, count));
  Tensors pixels;
  for (const Size size : plan_.data.text_rows.at(encoder.folder()).images)
    pixels.push_back(at::empty({1, 3, size.height, size.width}, at::kMeta));
  return pixels.empty() ? encoder.encode(ids(encoder, count))
                        : as_seeing(encoder)->encode_with(ids(encoder, 1), pixels);
}

Tensor Tracer::encode_image(Size size) {
  const at::NoGradGuard no_grad;
  restart();
  const Loaded loaded(opened_, opened_.network(Role::picture_encoder),
                      encoder_placement(plan_.execution, Role::picture_encoder, at::kMeta));
  weight_bytes_ = trace_.live_bytes();
  return encode_in_tiles(model_, at::empty({1, 3, size.height, size.width}, at::kMeta), plan_.execution.encode_tile)
      .mean;
}

Batch Tracer::batch_of(const Image& image, const EncodedShapes& shapes, int64_t images) const {
  const ShapeSource source(shapes);
  const Draws draws(images, {.image = static_cast<size_t>(&image - plan_.data.manifest.images.data())});
  return BatchBuilder(plan_.config.objective, plan_.data, opened_, source).build(draws).to(at::kMeta);
}

}  // namespace gesso
