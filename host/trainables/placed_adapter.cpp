#include "trainables/placed_adapter.h"

#include "util/text.h"

namespace gesso {

PlacedAdapter::PlacedAdapter(const AdapterFile& file, const KeyIndex& index, std::string model)
    : file_(&file), model_(std::move(model)), left_(file.unknown_keys()) {
  file.refuse_unread_kinds();
  for (const AdapterFile::Entry& entry : file.entries()) {
    const std::vector<KeyPlace> places = index.find(entry.stem, entry.tensor());
    if (!places.empty()) {
      const auto fitting =
          std::ranges::find(places, file.rows_in(entry), [](const KeyPlace& one) { return one.rows.count; });
      const KeyPlace& place = fitting != places.end() ? *fitting : places[0];
      by_weight_[place.weight.get()].push_back({&entry, place});
    } else if (index.is_dropped(entry.stem)) {
      dropped_.push_back(&entry);
    } else {
      for (const auto& [suffix, key] : entry.keys) left_.push_back(key);
    }
  }
  for (auto& [weight, changes] : by_weight_)
    std::ranges::stable_sort(changes, {}, [](const Change& change) { return change.place.rows.first; });
}

std::shared_ptr<AttachedAdapter> PlacedAdapter::adapter_of(const Changes& changes, at::Device device, double strength) {
  const Network& network = *changes[0].place.network;
  const LinearSite& layer = *changes[0].place.layer;
  std::vector<StoredUpdate> updates;
  updates.reserve(changes.size());
  for (const auto& [entry, place] : changes) {
    if (!updates.empty() && place.rows.first < updates.back().rows.first + updates.back().rows.count) {
      fail(file_->path(), ": ", entry->stem, " changes the same rows as ", changes[updates.size() - 1].entry->stem,
           ". Use a file with one form of keys.");
    }
    updates.push_back(file_->read(*entry, place.rows, network.spec.folder));
    updates.back().as_exported = place.rows.count == layer.out && entry->stem == kohya_key(network, layer);
  }
  auto adapter = file_->adapter_of(site_of(network, layer, device), updates, strength);
  if (!adapter && layer.window)
    file_->refuse("an adapter on convolutions of another kind than the plugins have", changes[0].entry->stem);
  for (size_t i = 0; i < changes.size(); ++i) leave(*changes[i].entry, updates[i]);
  return adapter;
}

Tensor PlacedAdapter::offset_of(const Changes& changes) {
  Tensor offset = at::zeros(changes[0].place.weight->shape);
  for (const auto& [entry, place] : changes) {
    Shape shape = place.weight->shape;
    std::vector updates{file_->read(*entry, {.count = place.rows.count}, place.network->spec.folder)};
    StoredUpdate& update = updates[0];
    Tensor change = update.take(entry->difference());
    if (!change.defined() && shape.size() == 2) {
      const auto adapter = file_->adapter_of({Weight(place.weight), shape[1], update.rows.count, update.rows}, updates);
      if (const auto found = adapter ? adapter->low_rank() : std::nullopt)
        change = found->up.mm(found->down) * found->scale;
    }
    if (!shape.empty()) shape[0] = place.rows.count;
    if (shape.empty() || !change.defined() || change.sizes() != shape)
      fail(update.name, " does not fit that weight, which is ", at::IntArrayRef(shape),
           ". Use the model that it was made for.");
    offset.narrow(0, place.rows.first, place.rows.count).add_(place.rows.reordered(change));
    update.take("alpha");
    leave(*entry, update);
  }
  return offset;
}

void PlacedAdapter::leave(const AdapterFile::Entry& entry, const StoredUpdate& update) {
  for (const auto& [suffix, tensor] : update.tensors) left_.push_back(entry.keys.at(suffix));
}

void PlacedAdapter::require_all_taken() const {
  if (left_.empty()) return;
  fail(file_->path(), " has ", counted(std::ssize(left_), "tensor"), " that no layer of ", model_, " takes (",
       join_some(left_, 3), "). ", file_->way_out(), " that was made for this model.");
}

}  // namespace gesso
