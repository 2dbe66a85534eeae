#include "adapter_tools/weight_changes.h"

#include <gesso/log.h>

#include "model/layouts.h"
#include "util/printable.h"
#include "util/text.h"

namespace gesso {
namespace {

/// Any kind's change to a matrix is its change to the layer's answers to the unit vectors.
void add_by_probing(const Tensor& matrix, const LinearSite& layer, const AttachedAdapter& adapter) {
  constexpr int64_t at_a_time = 2048;
  for (int64_t first = 0; first < layer.in; first += at_a_time) {
    between_layers();
    const int64_t count = std::min(at_a_time, layer.in - first);
    const Tensor units = at::zeros({count, layer.in});
    units.diagonal(first).fill_(1);
    const Tensor columns = matrix.narrow(1, first, count);
    if (const auto& window = layer.window) {
      const Tensor patches = units.view({count, -1, window->size, window->size});
      columns.add_(adapter.added_to({.x = patches, .weight = layer.weight}).flatten(1).t());
    } else {
      const Tensor changed = adapter.apply({.x = units.unsqueeze(0), .weight = layer.weight})[0].t();
      columns.add_(changed - layer.weight.get().narrow(1, first, count));
    }
  }
}

void warn_of_what_is_left_out(const PlacedAdapter& placed) {
  const AdapterFile& file = placed.file();
  if (!file.embedding_keys().empty())
    log::warn(printable(
        concat(file.path(), " also holds an embedding (", file.embedding_keys()[0], "), which is not baked.")));
  if (placed.dropped().empty()) return;
  log::warn(printable(concat(file.path(), " has ", counted(std::ssize(placed.dropped()), "layer"),
                             " for a text encoder that the model lacks, or that Gesso never reads (see ",
                             placed.dropped()[0]->stem, "). The result is without them. ",
                             "A diffusers folder has all the encoders.")));
}

}  // namespace

WeightChanges::WeightChanges(const std::vector<WeightedFile>& files, const Skeleton& skeleton,
                             const AdapterKinds& kinds) {
  const KeyIndex index(skeleton.networks);
  for (const auto& [path, weight] : files) {
    PlacedAdapter placed(files_.emplace_back(path, kinds), index, skeleton.name);
    for (const auto& [state, changes] : placed.by_weight()) {
      between_layers();
      changes[0].place.layer != nullptr ? void(placed.adapter_of(changes, at::kCPU, 1))
                                        : void(placed.offset_of(changes));
    }
    placed.require_all_taken();
    if (placed.by_weight().empty())
      fail(path.string(), " has no adapter for any layer of ", skeleton.name, ". Check that it is the right file.");
    warn_of_what_is_left_out(placed);
    if (weight != 0) placed_.emplace_back(std::move(placed), weight);
  }
}

LazyTensors WeightChanges::of(const Network& network) {
  LazyTensors tensors;
  for (const auto& weight : network.weights) {
    if (std::ranges::none_of(placed_, [&](const auto& one) { return one.first.by_weight().contains(weight.get()); }))
      continue;
    for (const WeightState::InFiles& part : weight->stored) {
      tensors[part.name] = {.shape = part.shape, .make = [this, weight, name = part.name] {
                              return parts_of(*weight, sum_for(*weight)).at(name);
                            }};
    }
  }
  return tensors;
}

Tensor WeightChanges::sum_for(const WeightState& weight) {
  for (const auto& [known, sum] : recent_) {
    if (known == &weight) return sum;
  }
  if (recent_.size() == 2) recent_.pop_front();
  Tensor sum = at::zeros(weight.shape);
  for (auto& [placed, strength] : placed_) {
    const auto found = placed.by_weight().find(&weight);
    if (found == placed.by_weight().end()) continue;
    const LinearSite* layer = found->second[0].place.layer;
    if (layer == nullptr) {
      sum.add_(placed.offset_of(found->second), strength);
      continue;
    }
    const auto adapter = placed.adapter_of(found->second, at::kCPU, strength);
    const Tensor matrix = sum.view({layer->out, layer->in});
    if (const auto update = adapter->low_rank()) {
      matrix.narrow(0, update->first_row, update->up.size(0)).addmm_(update->up * update->scale, update->down);
    } else {
      add_by_probing(matrix, *layer, *adapter);
    }
  }
  recent_.emplace_back(&weight, sum);
  return sum;
}

}  // namespace gesso
