#include "trainables/adapter_reader.h"

#include <gesso/log.h>

#include "trainables/placed_adapter.h"

namespace gesso {
namespace {

void add_offset(PlacedAdapter& placed, const PlacedAdapter::Changes& changes, const AdapterUse& use) {
  const KeyPlace& place = changes[0].place;
  const Tensor offset = (placed.offset_of(changes) * use.strength).to(use.device);
  place.weight->offset = place.weight->offset.defined() ? place.weight->offset + offset : offset;
  for (const PlacedAdapter::Change& change : changes) {
    for (const auto& [suffix, tensor] : placed.file().read(*change.entry, {}, {}).tensors)
      place.network->offset_sources[change.entry->keys.at(suffix)] = tensor;
  }
}

void add_adapter(PlacedAdapter& placed, const PlacedAdapter::Changes& changes, const AdapterUse& use) {
  const auto adapter = placed.adapter_of(changes, use.device, use.strength);
  if (!adapter) return;
  if (use.control != nullptr) adapter->follow(*use.control);
  LinearSite& layer = *changes[0].place.layer;
  use.to_train ? void(layer.adapter = adapter) : layer.frozen.push_back(adapter);
}

}  // namespace

void attach_file(const OpenedModel& opened, const fs::path& file, const AdapterKinds& kinds, const AdapterUse& use) {
  const at::NoGradGuard no_grad;
  const AdapterFile stored(file, kinds);
  if (!stored.embedding_keys().empty() && !use.device.is_meta()) {
    log::warn(concat(stored.path(), " also holds an embedding (", stored.embedding_keys()[0],
                     "), which is not used. Its word is read as plain text."));
  }
  PlacedAdapter placed(stored, KeyIndex(opened.networks()), opened.info().name);
  bool has_layers = false;
  for (const auto& [weight, changes] : placed.by_weight()) {
    const auto& [entry, place] = changes[0];
    if (use.control != nullptr && (place.layer == nullptr || place.network->spec.role != Role::denoiser)) {
      fail("adapter.helper (", stored.path(), ") changes ", entry->stem,
           ", but a helper may adapt only the denoiser's linear layers and convolutions. Use another.");
    }
    if (place.layer != nullptr ? place.layer->unused : weight->is_buffer) continue;
    (place.layer != nullptr ? add_adapter : add_offset)(placed, changes, use);
    has_layers |= place.layer != nullptr;
  }
  placed.require_all_taken();
  if (!has_layers) fail(stored.path(), " has no adapter for any layer. Check that it is the right file.");
}

}  // namespace gesso
