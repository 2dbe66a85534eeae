#pragma once

#include <gesso/tensor.h>

#include <functional>
#include <memory>

namespace gesso {

/// Some ranks of a run, and their collectives. All members must make the same calls in the same order. If one fails,
/// the run ends.
///
/// A group without connections stands for a real one in a plan. Its collectives move nothing.
class Group {
 public:
  struct Connections;
  /// The result is there, for the device, once this has been called. It holds the tensors until it is destroyed.
  using Wait = std::function<void()>;

  Group() = default;
  Group(int64_t rank, int64_t size, std::shared_ptr<Connections> connections = nullptr)
      : rank_(rank), size_(size), connections_(std::move(connections)) {}

  int64_t rank() const { return rank_; }
  int64_t size() const { return size_; }

  /// Whether this rank's is the `index`-th of some tasks that the members take in turns.
  bool takes(size_t index) const { return static_cast<int64_t>(index) % size_ == rank_; }

  /// These take flat tensors on the device. `whole` has room for one `part` of each member.
  Wait sum(const Tensor& tensor) const;
  Wait gather(const Tensor& whole, const Tensor& part) const;
  Wait sum_and_scatter(const Tensor& part, const Tensor& whole) const;

  /// What each member gave, in their order. These run on the host, and do not wait for the device.
  Shape exchange(const Shape& numbers) const;
  std::vector<std::string> exchange(const std::string& text) const;

  /// For a failure after which this rank cannot keep in step with the others.
  [[noreturn]] void end_run(const std::exception& error) const;

 private:
  Tensor exchange(const Tensor& part) const;

  int64_t rank_ = 0, size_ = 1;
  std::shared_ptr<Connections> connections_;
};

}  // namespace gesso
