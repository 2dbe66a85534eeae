#include "step/lora_copier.h"

#include <gesso/runtime/lora_layout.h>

#include <set>

namespace gesso {

LoraCopier::LoraCopier(const std::vector<TrainedNetwork>& networks, const ReadsLoraCopies& strategy, bool bordered) {
  std::vector<ReadsLoraCopies::Copy> copies;
  const auto lay_out = [&](WeightState& matrix, const std::vector<std::shared_ptr<LinearSite>>& layers) {
    const auto loras = stacked_loras(layers);
    if (!loras || loras->empty()) return;
    std::ranges::copy(lay_out_loras(matrix, layers[0]->bias_state.get(), *loras, bordered), std::back_inserter(copies));
    widest_border_ = std::max(widest_border_, border_of(matrix));
  };
  for (const TrainedNetwork& one : networks) {
    std::set<const LinearSite*> done;
    for (const Joined& joined : one.network->joined) {
      if (!joined.whole->value.defined()) continue;
      lay_out(*joined.whole, joined.layers);
      for (int64_t row = 0; const auto& layer : joined.layers) {
        layer->weight_state->value = joined.whole->value.narrow(0, row, layer->out);
        row += layer->out;
        done.insert(layer.get());
      }
    }
    for (const auto& layer : one.network->linears) {
      if (!done.contains(layer.get())) lay_out(*layer->weight_state, {layer});
    }
  }
  if (!copies.empty()) refresh_ = strategy.copier(copies);
}

}  // namespace gesso
