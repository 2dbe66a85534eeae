#include "memory/block_swapper.h"

namespace gesso {

Units::Arrival BlockSwapper::bring(const Unit& unit) {
  Arrival arrival;
  std::vector<Uploader::Copy> copies;
  const auto copy_of = [&](const Tensor& home) {
    if (!home.defined()) return home;
    Tensor room = at::empty(home.sizes(), at::device(device_).dtype(home.scalar_type()));
    copies.push_back({.to = room, .from = [home] { return home; }, .pinned = device_.is_cuda() && home.is_pinned()});
    return room;
  };
  const auto from_files = [&](const WeightState& weight, const Tensor& room,
                              const std::function<Tensor(const FileTensor&)>& read) {
    for (const auto& [name, part] : parts_of(weight, room))
      copies.push_back({.to = part, .from = [this, read, name = name] { return read(files_.at(name)); }});
  };
  for (const WeightState* weight : unit) {
    Stored& stored = arrival.tensors[weight] = {copy_of(weight->value), copy_of(weight->scales)};
    if (stored.values.defined()) continue;
    if (weight->format != Format::packed) {
      stored.values = at::empty(weight->shape, at::device(device_).dtype(weight->compute_type));
      from_files(*weight, stored.values, &FileTensor::value);
      continue;
    }
    const auto bytes = [&](int64_t columns) {
      return at::empty({weight->shape[0], columns}, at::device(device_).dtype(at::kByte));
    };
    stored.values = bytes(weight->packing->row_bytes);
    from_files(*weight, stored.values, [](const FileTensor& tensor) { return tensor.read().values; });
    if (weight->packing->scale_bytes == 0) continue;
    stored.scales = bytes(weight->packing->scale_bytes);
    from_files(*weight, stored.scales, [](const FileTensor& tensor) { return tensor.read().scales; });
  }
  arrival.wait = uploader_.start(std::move(copies));
  return arrival;
}

}  // namespace gesso
