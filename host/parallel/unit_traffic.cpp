#include "parallel/unit_traffic.h"

namespace gesso {
namespace {

int64_t row_values(at::IntArrayRef shape) { return c10::multiply_integers(shape.slice(1)); }

/// A multiple of 16, so that the next one is aligned for any type.
int64_t padded_bytes(const Gathering::Shard& shard) {
  return (shard.place.most * row_values(shard.rows.sizes()) * static_cast<int64_t>(at::elementSize(shard.type)) + 15) /
         16 * 16;
}

int64_t padded_values(const WeightState& weight, const Group& group) {
  return rows_of(weight.shape, 0, group.size()).most * row_values(weight.shape);
}

/// Calls `copy` with the matching parts of a flat tensor and of its padded form, which has a row for each rank.
void by_ranks(const Tensor& flat, const Tensor& padded, const std::function<void(const Tensor&, const Tensor&)>& copy) {
  const int64_t width = padded.size(1);
  const int64_t full = flat.numel() / width;
  const int64_t rest = flat.numel() % width;
  if (full > 0) copy(flat.narrow(0, 0, full * width).view({full, width}), padded.narrow(0, 0, full));
  if (rest > 0) copy(flat.narrow(0, full * width, rest), padded[full].narrow(0, 0, rest));
}

}  // namespace

Gathering::Gathering(std::vector<Shard> shards, const Group& group, at::Device device) : shards_(std::move(shards)) {
  int64_t bytes = 0;
  for (const Shard& shard : shards_) bytes += padded_bytes(shard);
  if (bytes == 0) return;
  arrived_ = at::empty({group.size(), bytes}, at::device(device).dtype(at::kByte));
  const Tensor own = arrived_[group.rank()];
  for (int64_t offset = 0; const Shard& shard : shards_) {
    // Casting on the way from the host would be the host's work.
    own.narrow(0, offset, padded_bytes(shard))
        .view(shard.type)
        .narrow(0, 0, shard.rows.numel())
        .copy_(shard.rows.to(device, /*non_blocking=*/true).flatten());
    offset += padded_bytes(shard);
  }
  wait_ = group.gather(arrived_.view(-1), own);
}

void Gathering::await() {
  if (wait_) std::exchange(wait_, nullptr)();
}

const Tensors& Gathering::result() {
  await();
  if (!arrived_.defined()) return whole_;
  whole_.clear();
  for (int64_t offset = 0; const Shard& shard : shards_) {
    Shape shape = shard.rows.sizes().vec();
    shape[0] = shard.place.whole;
    const Tensor& whole = whole_.emplace_back(at::empty(shape, arrived_.options().dtype(shard.type)));
    by_ranks(whole.view(-1).view(at::kByte),
             arrived_.narrow(1, offset, shard.place.most * row_values(shape) * whole.element_size()),
             [](const Tensor& to, const Tensor& from) { to.copy_(from); });
    offset += padded_bytes(shard);
  }
  arrived_.reset();
  return whole_;
}

Gathering gather_weights(const Unit& unit, const Group& group, at::Device device) {
  std::vector<Gathering::Shard> shards;
  for (const WeightState* weight : unit) {
    const Rows place = rows_of(weight->shape, group.rank(), group.size());
    shards.push_back(
        {weight->value, place, weight->format == Format::plain ? weight->compute_type : weight->value.scalar_type()});
    if (weight->scales.defined()) shards.push_back({weight->scales, place, weight->scales.scalar_type()});
  }
  return {std::move(shards), group, device};
}

Scattering::Scattering(Unit trained, const Group& group, at::Device device)
    : trained_(std::move(trained)), group_(group) {
  int64_t values = 0;
  for (const WeightState* weight : trained_) values += padded_values(*weight, group);
  const Tensor all = at::zeros({group.size(), values}, at::device(device).dtype(at::kFloat));
  for (int64_t offset = 0; WeightState * weight : trained_) {
    const Tensor room = all.narrow(1, offset, padded_values(*weight, group));
    offset += room.size(1);
    if (const Tensor gradient = std::exchange(weight->leaf.mutable_grad(), {}); gradient.defined())
      by_ranks(gradient.reshape(-1), room, [](const Tensor& from, const Tensor& to) { to.copy_(from); });
  }
  summed_ = all.new_empty({values});
  wait_ = group.sum_and_scatter(summed_, all.view(-1));
}

void Scattering::deliver(const std::function<void(const WeightState&, const Tensor&)>& take) {
  std::exchange(wait_, nullptr)();
  for (int64_t offset = 0; const WeightState* weight : trained_) {
    take(*weight, summed_.narrow(0, offset, weight->value.numel()).view(weight->value.sizes()));
    offset += padded_values(*weight, group_);
  }
}

}  // namespace gesso
