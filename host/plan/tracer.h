#pragma once

#include <gesso/runtime/meta_trace.h>
#include <gesso/runtime/op_table.h>

#include "parallel/world.h"
#include "plan/allocator_model.h"
#include "plan/plan.h"
#include "step/batch.h"

namespace gesso {

int64_t bytes_of_all(const TensorMap& tensors);

/// In place of the cache: empty tensors of the shapes that it would give.
class ShapeSource final : public BatchSource {
 public:
  explicit ShapeSource(EncodedShapes shapes) : shapes_(std::move(shapes)) {}

  TensorMap latents(const Image& image, const Framing& framing) const override;
  TensorMap text(const Text& text) const override;
  TensorMap input(const InputImage& input) const override;

 private:
  EncodedShapes shapes_;
};

/// What all traces of a plan share: its kernels, the count of memory, and inputs on the meta device.
class Tracer {
 public:
  Tracer(const Plan& plan, const OpenedModel& opened);

 protected:
  static constexpr int64_t two_pages = 40 << 20;
  /// In percent, for a phase whose images differ in size.
  static constexpr int64_t margin_for_varied_sizes = 6;

  /// Starts a phase. A run, too, empties the allocator's cache between them.
  void restart(int64_t margin_percent = 3);

  /// All of the phase's peak that `known` does not explain is activations.
  Phase peak(Phase known) const;

  /// The scratch space inside ops leaves other gaps than the trace's, and in a step so does each bucket. So what
  /// comes and goes in a phase gets a share on top, and the pools' ends get two pages.
  int64_t overhead(const Split& split, int64_t held) const;

  /// cuBLAS keeps a workspace for each of the two threads that multiply, on each stream. A card that is not here may be
  /// one of those that get the larger size.
  int64_t cublas_bytes() const;

  /// An image of the micro-batch that has the most pixels, with its inputs', and how many that holds.
  std::pair<const Image*, int64_t> fullest_micro_batch(int64_t micro_batch) const;

  Tensor ids(const TextEncoder& encoder, int64_t count) const;
  EncodedShapes with_text_rows(EncodedShapes shapes, int64_t TextRows::* which) const;

  /// Each of these two is a phase.
  TensorMap encode_text(const TextEncoder& encoder, int64_t count);
  Tensor encode_image(Size size);

  /// Of so many images like that one, whose bucket the shapes are for.
  Batch batch_of(const Image& image, const EncodedShapes& shapes, int64_t images) const;

  const Plan& plan_;
  const OpenedModel& opened_;
  const Model& model_;
  World world_;
  ActiveKernels kernels_;
  std::shared_ptr<AllocatorModel> allocator_;  ///< null for a CPU
  MetaTrace trace_;
  int64_t weight_bytes_ = 0;  ///< of the encoder that ran last

 private:
  int64_t held_at_start_ = 0, margin_percent_ = 0;  ///< of the phase
};

}  // namespace gesso
