#include "memory/loaded.h"

#include <gesso/log.h>

#include <numeric>

#include "memory/block_swapper.h"
#include "memory/quantized_file.h"
#include "util/signals.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

Format format_in(const WeightState& weight, const Placement& placement) {
  if (is_quantized_in(weight, placement.format)) return placement.format;
  return weight.packing && !placement.trained_type ? Format::packed : Format::plain;
}

/// Gives each weight its values, one at a time.
class Filler {
 public:
  Filler(const OpenedModel& opened, const Network& network, const Placement& placement)
      : placement_(placement),
        device_(placement.compute.device()),
        type_(placement.trained_type.value_or(placement.compute.dtype().toScalarType())) {
    if (device_.is_meta()) return;
    files_ = opened.tensors(network);
    if (placement.format != Format::plain)
      quantized_ = open_quantized(opened, network, placement.format, placement.cache_folder);
  }

  FileTensors files() && { return std::move(files_); }

  /// Makes the members, which are of one format, rows of one matrix, ready to be filled.
  void join(const Joined& joined) const {
    WeightState& whole = *joined.whole;
    whole.compute_type = type_;
    whole.format = format_in(*joined.members[0], placement_);
    whole.packing = joined.members[0]->packing;
    Stored room;
    if (whole.format == Format::plain) {
      room.values = at::empty(whole.shape, placement_.compute);
    } else {
      room = whole.format == Format::packed ? packed_room(*whole.packing, whole.shape[0], /*swapped=*/false)
                                            : empty_quantized(whole.shape, whole.format, device_);
    }
    whole.value = room.values;
    whole.scales = room.scales;
    for (int64_t row = 0; const auto& member : joined.members) {
      member->value = room.values.narrow(0, row, member->shape[0]);
      if (room.scales.defined()) member->scales = room.scales.narrow(0, row, member->shape[0]);
      row += member->shape[0];
    }
  }

  void fill(WeightState& weight, bool swapped) const {
    weight.compute_type = placement_.compute.dtype().toScalarType();
    const auto shard = placement_.shards.find(&weight);
    const bool sharded = shard != placement_.shards.end();
    const bool stays_in_file = swapped && placement_.mapped && !placement_.trained_type && !sharded;
    weight.format = format_in(weight, placement_);
    if (is_quantized_in(weight, placement_.format))
      return fill_quantized(weight, sharded ? &shard->second : nullptr, swapped, stays_in_file);
    if (stays_in_file) return;
    if (weight.format == Format::packed)
      return fill_packed(weight, sharded ? shard->second : Rows{.count = weight.shape[0]}, swapped);

    sharded ? read_rows(weight, shard->second, swapped) : read_whole(weight, swapped);
    if (!placement_.trained_type || weight.is_buffer) return;
    const Tensor stand_in = at::zeros({}, placement_.compute.dtype(sharded ? weight.compute_type : type_));
    weight.leaf = swapped || sharded ? stand_in.expand(weight.shape).detach() : weight.value;
    weight.leaf.requires_grad_();
  }

 private:
  Tensor room(at::IntArrayRef shape, at::ScalarType type, bool swapped) const {
    return swapped ? host_empty(shape, type, device_) : at::empty(shape, at::device(device_).dtype(type));
  }

  void read_whole(WeightState& weight, bool swapped) const {
    if (placement_.channels_last && weight.shape.size() == 4 && !placement_.trained_type && !swapped)
      weight.value = at::empty(weight.shape, placement_.compute, at::MemoryFormat::ChannelsLast);
    if (!weight.value.defined()) weight.value = room(weight.shape, type_, swapped);
    for (const auto& [name, part] : device_.is_meta() ? TensorMap() : parts_of(weight, weight.value))
      files_.at(name).copy_to(part);
  }

  void read_rows(WeightState& weight, const Rows& rows, bool swapped) const {
    Shape shape = weight.shape;
    shape[0] = rows.count;
    weight.value = room(shape, type_, swapped);
    for_pieces(weight, rows, [&](const FileTensor& piece, int64_t row) {
      piece.copy_to(weight.value.narrow(0, row, piece.shape[0]));
    });
  }

  Stored packed_room(const Packing& packing, int64_t rows, bool swapped) const {
    return {room({rows, packing.row_bytes}, at::kByte, swapped),
            packing.scale_bytes > 0 ? room({rows, packing.scale_bytes}, at::kByte, swapped) : Tensor()};
  }

  void fill_packed(WeightState& weight, const Rows& rows, bool swapped) const {
    const Packing& packing = *weight.packing;
    if (!weight.value.defined()) {
      const Stored own = packed_room(packing, rows.count, swapped);
      weight.value = own.values;
      weight.scales = own.scales;
    }
    for_pieces(weight, rows, [&](const FileTensor& piece, int64_t row) {
      const OnHost host;
      const Stored in_file = piece.read();
      weight.value.narrow(0, row, piece.shape[0]).copy_(in_file.values);
      if (packing.scale_bytes > 0) weight.scales.narrow(0, row, piece.shape[0]).copy_(in_file.scales);
      piece.release();
    });
  }

  /// What the files have of those rows, each piece with its place among them.
  void for_pieces(const WeightState& weight, const Rows& rows,
                  const std::function<void(const FileTensor&, int64_t)>& visit) const {
    for (int64_t start = 0; const WeightState::InFiles& part : weight.stored) {
      const int64_t first = std::max(start, rows.first);
      const int64_t count = std::min(start + part.shape[0], rows.first + rows.count) - first;
      if (count > 0 && !device_.is_meta()) visit(files_.at(part.name).narrow(first - start, count), first - rows.first);
      start += part.shape[0];
    }
  }

  void fill_quantized(WeightState& weight, const Rows* rows, bool swapped, bool stays_in_file) const {
    const auto placed = [&](const Tensor& in_file, const Tensor& joined) {
      if (stays_in_file) return in_file;
      const Tensor own = rows != nullptr ? in_file.slice(0, rows->first, rows->first + rows->count) : in_file;
      Tensor copy = joined.defined() ? joined : room(own.sizes(), own.scalar_type(), swapped);
      if (!device_.is_meta()) copy_from_file(copy, own);
      return copy;
    };
    const Stored in_file = device_.is_meta() ? without_memory(weight) : quantized_.at(weight.stored[0].name);
    weight.value = placed(in_file.values, weight.value);
    weight.scales = placed(in_file.scales, weight.scales);
  }

  /// What stands for a mapped file in a trace.
  static Stored without_memory(const WeightState& weight) {
    const Stored small = empty_quantized({1, weight.shape[1]}, weight.format, at::kMeta);
    const auto expanded = [&](const Tensor& row) { return row.new_empty({}).expand({weight.shape[0], row.size(1)}); };
    return {expanded(small.values), expanded(small.scales)};
  }

  const Placement& placement_;
  at::Device device_;
  at::ScalarType type_;
  FileTensors files_;
  std::map<std::string, Stored> quantized_;
};

/// 0, 1/2, 1/4, 3/4 and so on.
uint32_t bits_reversed(uint32_t index) {
  uint32_t reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed = reversed << 1 | (index >> bit & 1);
  return reversed;
}

}  // namespace

std::vector<BlockState*> outermost_blocks(const Network& network) {
  std::vector<BlockState*> found;
  std::set<const WeightState*> taken;
  for (const auto& block : network.blocks) {
    if (block->weights.empty() || taken.contains(block->weights[0].get())) continue;
    for (const auto& weight : block->weights) taken.insert(weight.get());
    found.push_back(block.get());
  }
  return found;
}

std::vector<BlockState*> swapped_blocks(const Network& network, int64_t count) {
  const std::vector<BlockState*> all = outermost_blocks(network);
  std::vector<uint32_t> order(all.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](uint32_t i) { return std::pair(!all[i]->forward_only, bits_reversed(i)); });
  order.resize(std::min(count, std::ssize(all)));
  std::ranges::sort(order);
  std::vector<BlockState*> chosen;
  std::ranges::transform(order, std::back_inserter(chosen), [&](uint32_t i) { return all[i]; });
  return chosen;
}

int64_t frozen_bytes(const WeightState& weight, at::ScalarType type) {
  return weight.packing ? weight.shape[0] * (weight.packing->row_bytes + weight.packing->scale_bytes)
                        : c10::multiply_integers(weight.shape) * static_cast<int64_t>(at::elementSize(type));
}

Loaded::Loaded(const OpenedModel& opened, Network& network, const Placement& placement) : network_(&network, &unload) {
  std::vector<Units::Block> units;
  const auto& shards = placement.shards;
  for (const BlockState* block : swapped_blocks(network, placement.swapped)) {
    Units::Unit& unit = units.emplace_back(Units::Block{.forward_only = block->forward_only}).weights;
    for (const auto& weight : block->weights) {
      if (shards.empty() || shards.contains(weight.get())) swapped_.insert(unit.emplace_back(weight.get()));
    }
  }

  Filler filler(opened, network, placement);
  for (const Joined& joined : network.joined) {
    const WeightState& first = *joined.members[0];
    const auto is_alike = [&](const auto& member) {
      const Format format = format_in(*member, placement);
      return format == format_in(first, placement) && (format != Format::packed || member->packing == first.packing);
    };
    if (!placement.trained_type && !on_host(first) && !shards.contains(&first) &&
        std::ranges::all_of(joined.members, is_alike))
      filler.join(joined);
  }
  for (const auto& weight : network.weights) {
    stop_if_requested();
    filler.fill(*weight, on_host(*weight));
    note_progress();
  }
  if (!units.empty() && shards.empty())
    units_ = std::make_unique<BlockSwapper>(std::move(units), std::move(filler).files(), placement.compute.device());
}

std::list<Loaded> load_encoder(const OpenedModel& opened, const TextEncoder& encoder, const Placement& placement) {
  std::list<Loaded> all;
  for (Network* network : opened.networks_of(encoder)) all.emplace_back(opened, *network, placement);
  return all;
}

Loaded::~Loaded() {
  try {
    release();
  } catch (const std::exception& error) {
    log::warn("A copy to the device failed: " + first_line(error));
  }
}

void Loaded::release() const {
  if (units_) units_->release();
}

int64_t Loaded::device_bytes() const {
  int64_t bytes = 0;
  for (const auto& weight : network_->weights) {
    for (const Tensor& tensor : {weight->value, weight->scales})
      bytes += tensor.defined() && !on_host(*weight) ? static_cast<int64_t>(tensor.nbytes()) : 0;
  }
  return bytes;
}

void Loaded::unload(Network* network) {
  const auto empty = [](WeightState& weight) {
    weight.value = weight.leaf = weight.scales = Tensor();
    weight.lora_copies.reset();
    weight.residence = nullptr;
    weight.format = Format::plain;
  };
  for (const Joined& joined : network->joined) empty(*joined.whole);
  for (const auto& weight : network->weights) empty(*weight);
}

}  // namespace gesso
