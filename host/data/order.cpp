#include "data/order.h"

#include <map>

#include "util/random.h"

namespace gesso {

Order::Order(std::vector<Entry> images, int64_t global_batch, int64_t seed)
    : images_(std::move(images)), global_batch_(global_batch), seed_(seed) {
  for (size_t i = 0; i < images_.size(); ++i) {
    auto& list = images_[i].regularizes ? regularizers_ : subjects_;
    list.insert(list.end(), images_[i].repeats, i);
  }
  samples_ = std::ssize(subjects_) * (regularizers_.empty() ? 1 : 2);
}

std::vector<size_t> Order::members_of(int64_t epoch) const {
  std::vector<size_t> members = subjects_;
  std::vector<size_t> round;
  for (int64_t turn = (epoch - 1) * std::ssize(subjects_); std::ssize(members) < samples_; ++turn) {
    const int64_t place = turn % std::ssize(regularizers_);
    if (round.empty() || place == 0)
      Random(seed_, Purpose::regularization, turn - place).shuffle(round = regularizers_);
    members.push_back(round[place]);
  }
  return members;
}

// Each bucket fills as many whole steps as it can. What is left of the buckets shares the others, and the one short
// step comes last.
std::vector<size_t> Order::shuffled(int64_t epoch) const {
  Random random(seed_, Purpose::order, epoch);
  std::map<std::tuple<Size, std::vector<Size>>, std::vector<size_t>> by_bucket;
  for (const size_t image : members_of(epoch)) by_bucket[images_[image].shapes()].push_back(image);

  std::vector<std::vector<size_t>> steps;
  const auto take_whole_updates = [&](std::vector<size_t>& from) {
    for (; std::ssize(from) >= global_batch_; from.resize(from.size() - global_batch_)) {
      steps.emplace_back(from.end() - global_batch_, from.end());
    }
  };
  std::vector<std::vector<size_t>> remainders;
  for (auto& [bucket, members] : by_bucket) {
    random.shuffle(members);
    take_whole_updates(members);
    remainders.push_back(members);
  }
  random.shuffle(remainders);
  std::vector<size_t> left;
  for (const auto& remainder : remainders) left.insert(left.end(), remainder.begin(), remainder.end());
  take_whole_updates(left);
  random.shuffle(steps);
  steps.push_back(left);

  std::vector<size_t> order;
  for (const auto& draws : steps) order.insert(order.end(), draws.begin(), draws.end());
  return order;
}

Draws Order::draws_of(int64_t step) const {
  if (known_epoch_ != epoch(step)) {
    known_epoch_ = epoch(step);
    known_order_ = shuffled(known_epoch_);
  }
  const int64_t first = (step - 1) % steps_per_epoch() * global_batch_;
  Draws draws;
  for (int64_t i = first; i < std::min(first + global_batch_, samples_); ++i) {
    draws.push_back({.image = known_order_[i], .position = (known_epoch_ - 1) * samples_ + i});
  }
  return draws;
}

std::vector<Draws> Order::micro_batches(const Draws& draws, int64_t batch_size) const {
  std::vector<Draws> micro_batches;
  for (const Draw& draw : draws) {
    const bool joins = !micro_batches.empty() && std::ssize(micro_batches.back()) < batch_size &&
                       images_[micro_batches.back()[0].image].shapes() == images_[draw.image].shapes();
    (joins ? micro_batches.back() : micro_batches.emplace_back()).push_back(draw);
  }
  return micro_batches;
}

}  // namespace gesso
