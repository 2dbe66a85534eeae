#include "step/gradient_reducer.h"

#include <numeric>

#include "util/watchdog.h"

namespace gesso {
namespace {

constexpr int64_t largest_bucket = 8 << 20;  // values
constexpr int64_t fewest_buckets = 4;
constexpr size_t most_running = 2;

}  // namespace

// Backward reaches the denoiser's last weights first, and the text encoders last.
GradientReducer::GradientReducer(OptimizerState& optimizer, const World::Mesh& mesh)
    : optimizer_(optimizer), all_(mesh.all) {
  if (optimizer.flat_gradients().defined()) return;
  const std::vector<Trained>& trained = optimizer.trained();
  std::vector<size_t> order(trained.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {},
                           [&](size_t i) { return std::pair(trained[i].shard.has_value(), trained[i].trainable); });
  int64_t total = 0;
  for (const Trained& one : trained) total += one.padded_values();
  const int64_t capacity = std::min(largest_bucket, total / fewest_buckets);

  for (const size_t index : order) {
    const Group* group = trained[index].shard ? &mesh.replicas : &mesh.all;
    const int64_t values = trained[index].value.numel();
    if (group->size() == 1 || values == 0) continue;
    if (buckets_.empty() || buckets_.back().group != group || buckets_.back().values + values > capacity)
      buckets_.push_back({.group = group});
    buckets_.back().members.push_back(index);
    buckets_.back().values += values;
    bucket_of_[index] = buckets_.size() - 1;
  }
}

void GradientReducer::start_next() {
  if (running_.size() == most_running) finish_oldest();
  const Bucket& bucket = buckets_[started_];
  Tensors gradients;
  for (const size_t member : bucket.members)
    gradients.push_back(optimizer_.gradient(member).reshape(-1).to(at::kFloat));
  const Tensor flat = gradients.size() == 1 ? gradients[0] : at::cat(gradients);
  running_.push_back({&bucket, flat, bucket.group->sum(flat)});
  ++started_;
}

void GradientReducer::finish_oldest() {
  const Running oldest = std::move(running_.front());
  running_.pop_front();
  oldest.wait();
  for (int64_t offset = 0; const size_t member : oldest.bucket->members) {
    const Tensor& value = optimizer_.trained()[member].value;
    optimizer_.replace_gradient(member, oldest.flat.narrow(0, offset, value.numel()).view(value.sizes()));
    offset += value.numel();
  }
  note_progress();
}

void GradientReducer::arrived(size_t trained) {
  const at::NoGradGuard no_grad;
  if (bucket_of_.contains(trained)) ++buckets_[bucket_of_[trained]].arrived;
  while (started_ < buckets_.size() && buckets_[started_].arrived == buckets_[started_].members.size()) start_next();
}

void GradientReducer::finish() {
  const at::NoGradGuard no_grad;
  if (optimizer_.flat_gradients().defined()) all_.sum(optimizer_.flat_gradients())();
  while (started_ < buckets_.size()) start_next();
  while (!running_.empty()) finish_oldest();
  started_ = 0;
  for (Bucket& bucket : buckets_) bucket.arrived = 0;
}

}  // namespace gesso
