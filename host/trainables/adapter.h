#pragma once

#include <gesso/runtime/network.h>

#include <span>

#include "config/config.h"
#include "trainables/dropout.h"
#include "trainables/rank.h"
#include "util/random.h"

namespace gesso {

/// By `RowSpan::part`, and then by their suffixes in kohya's files.
using KohyaTensors = std::map<std::string, TensorMap>;

/// An adapter that the host can train and store. Its tensors are fp32.
class HostAdapter : public Adapter {
 public:
  /// As in `adapter.name`.
  virtual std::string kind() const = 0;

  /// Nothing if it has no factor of low rank.
  virtual std::optional<RankAndAlpha> rank() const = 0;

  /// Readies an adapter from a file for training. The layer's weight is loaded.
  virtual void start_training(const LinearSite& /*layer*/) {}

  /// `dropout` must outlive the adapter, and `layer` tells it from the others.
  virtual void use_dropout(const Dropout& /*dropout*/, int64_t /*layer*/) {}

  /// For ComfyUI's arithmetic. The layer's weight is loaded.
  virtual KohyaTensors to_kohya(const LinearSite& layer) const = 0;
};

/// A linear layer, and how the original layout has it.
struct Target {
  const LinearSite& layer;
  bool halves_swapped = false;
};

/// The rows of a layer that an update is for.
struct RowSpan {
  int64_t first = 0, count = 0;
  std::string part;             ///< its declared path; empty for the original layout's whole matrix
  bool halves_swapped = false;  ///< whether the update's rows are in that order

  /// Either way between the update's order and the declared one.
  Tensor reordered(const Tensor& x, int64_t axis = 0) const;
};

/// From a file: what it has under one name, in fp32 on the host, by kohya's suffixes.
struct AdapterTensors {
  TensorMap tensors;
  std::string stem;  ///< that name, as the file has it
  std::string name;  ///< for messages
  RowSpan rows;
  double strength = 1;
  std::optional<double> peft_alpha;  ///< from a config, in place of a tensor
  bool rank_stabilised = false;

  Tensor take(const std::string& suffix);
  /// alpha / rank, or 1 if there is no alpha.
  double take_scale(int64_t rank);
  /// With the rows in the declared order, and without the strength.
  ops::Lora take_lora(const LinearSite& layer);
  [[noreturn]] void does_not_fit(const LinearSite& layer) const;
};

/// As a fresh linear layer is: uniform within 1 / sqrt(columns). It is drawn on the host, so every device starts alike.
Tensor random_matrix(int64_t rows, int64_t columns, Random& random, at::Device device);

std::shared_ptr<HostAdapter> new_lora(const Target& target, const AdapterSettings& settings, Random random,
                                      at::Device device);
std::shared_ptr<HostAdapter> new_lokr(const Target& target, const AdapterSettings& settings, Random random,
                                      at::Device device);

/// Each takes what a file has for one layer, in the order of the rows, and leaves the tensors that it has no use for.
using FileUpdates = std::span<AdapterTensors>;
/// A LoRA, or a DoRA if there are magnitudes. Unless it `keeps_alpha`, the scale goes into the up matrix.
std::shared_ptr<HostAdapter> read_lora(const Target& target, FileUpdates updates, bool keeps_alpha, at::Device device);
/// A DoRA with a magnitude for each input, as OneTrainer's are by default.
std::shared_ptr<HostAdapter> read_column_dora(const LinearSite& layer, FileUpdates updates, at::Device device);
std::shared_ptr<HostAdapter> read_lokr(const LinearSite& layer, FileUpdates updates, at::Device device);

/// Of the rows of `weight` + `update`, which is never formed. A row of zeros, as pruned models have, gives a tiny
/// length.
Tensor updated_row_lengths(const Tensor& weight, const ops::Lora& update);

/// The update of a plain LoRA, in the declared layout.
ops::Lora lora_of(const Adapter& adapter);

}  // namespace gesso
