#include "memory/streamer.h"

namespace gesso {

Units::Arrival Streamer::bring(const Unit& unit) {
  Arrival arrival;
  std::vector<Uploader::Copy> copies;
  const auto copy_of = [&](const Tensor& home) {
    if (!home.defined()) return home;
    Tensor room = at::empty(home.sizes(), at::device(device_).dtype(home.scalar_type()));
    copies.push_back({.to = room, .from = [home] { return home; }, .pinned = device_.is_cuda() && home.is_pinned()});
    return room;
  };
  for (const WeightState* weight : unit) {
    Stored& stored = arrival.tensors[weight] = {copy_of(weight->value), copy_of(weight->scales)};
    if (stored.values.defined()) continue;
    stored.values = at::empty(weight->shape, at::device(device_).dtype(weight->compute_type));
    for (const auto& [name, part] : parts_of(*weight, stored.values)) {
      copies.push_back({.to = part, .from = [this, name = name] { return files_.at(name).value(); }});
    }
  }
  arrival.wait = uploader_.start(std::move(copies));
  return arrival;
}

}  // namespace gesso
