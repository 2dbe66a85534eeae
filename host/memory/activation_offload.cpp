#include "memory/activation_offload.h"

#include "memory/side_copy.h"
#include "memory/transfer.h"

namespace gesso {

/// One block's inputs.
class ActivationOffload::Parcel {
 public:
  Parcel(const Tensors& inputs, std::optional<c10::Stream> stream, std::weak_ptr<Parcel> before)
      : stream_(stream), before_(std::move(before)) {
    Tensors leaving;
    for (const Tensor& input : inputs) {
      leaving.push_back(input.contiguous());
      layouts_.emplace_back(input.sizes().vec(), input.options());
      // LibTorch reuses a pinned buffer only for the same power of two. Pieces of one size serve every bucket.
      const int64_t length = std::min((4 << 20) / input.element_size(), power_of_two_for(input.numel()));
      Tensors& pieces = on_host_.emplace_back();
      for (int64_t start = 0; start < input.numel(); start += length)
        pieces.push_back(
            briefly_pinned({length}, input.scalar_type(), input.device()).slice(0, 0, input.numel() - start));
    }
    start(leaving, /*to_host=*/true);
  }

  Tensors settle() const { return copy_->join(); }

  Tensors give_back() {
    fetch();
    Tensors inputs = settle();
    if (const auto before = before_.lock()) before->fetch();
    return inputs;
  }

 private:
  void fetch() {
    if (on_host_.empty()) return;
    Tensors rooms;
    for (const auto& [shape, options] : layouts_) rooms.push_back(at::empty(shape, options));
    start(rooms, /*to_host=*/false);
    on_host_.clear();
  }

  void start(const Tensors& on_device, bool to_host) {
    copy_ = std::make_unique<SideCopy>(stream_, on_device, [&] {
      for (size_t i = 0; i < on_device.size(); ++i) {
        const Tensors parts = on_device[i].view(-1).split(on_host_[i][0].numel());
        for (size_t j = 0; j < parts.size(); ++j)
          (to_host ? on_host_[i][j] : parts[j]).copy_(to_host ? parts[j] : on_host_[i][j], /*non_blocking=*/true);
      }
    });
  }

  std::optional<c10::Stream> stream_;
  std::weak_ptr<Parcel> before_;
  std::vector<std::pair<Shape, at::TensorOptions>> layouts_;
  std::vector<Tensors> on_host_;
  std::unique_ptr<SideCopy> copy_;
};

ActivationOffload::ActivationOffload(at::Device device, bool ahead) : stream_(side_stream(device)), ahead_(ahead) {}

Offloaded ActivationOffload::operator()(const Tensors& inputs) {
  const auto parcel = std::make_shared<Parcel>(inputs, stream_, last_);
  if (ahead_) last_ = parcel;
  return {.settle = [parcel] { parcel->settle(); }, .give_back = [parcel] { return parcel->give_back(); }};
}

}  // namespace gesso
