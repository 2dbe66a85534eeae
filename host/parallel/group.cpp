#include "parallel/group.h"

#include <c10/util/ScopeExit.h>
#include <gesso/error.h>
#include <gesso/runtime/on_host.h>

#include "parallel/connections.h"
#include "util/errors.h"

namespace gesso {
namespace {

using Work = c10::intrusive_ptr<c10d::Work>;

/// Gloo's working copies are the host's, as NCCL's own buffers are outside the allocator.
auto guarded(Heartbeat& heartbeat, bool on_gpu, const auto& call) {
  const OnHost host;
  const at::NoGradGuard no_grad;
  heartbeat.waiting = true;
  const auto stop_waiting = c10::make_scope_exit([&] { heartbeat.waiting = false; });
  try {
    return call();
  } catch (const std::exception& error) {
    if (!on_gpu) heartbeat.connection_failed(first_line(error) + "\nCheck the network.");
    if (ends_the_device(error)) throw;
    heartbeat.connection_failed(concat(message_of(error), "\n", nccl_advice(message_of(error))));
  }
}

Group::Wait start(const std::shared_ptr<Group::Connections>& connections, Tensors tensors,
                  const std::function<Work(Tensors&)>& call) {
  if (!connections) return [tensors] {};
  Heartbeat* heartbeat = connections->heartbeat;
  const at::Device device = tensors[0].device();
  return [heartbeat, device, work = guarded(*heartbeat, device.is_cuda(), [&] { return call(tensors); }), tensors] {
    guarded(*heartbeat, device.is_cuda(), [&] { work->wait(); });
    if (device.is_cuda()) heartbeat->note_gpu_waits(device);
  };
}

}  // namespace

Group::Wait Group::sum(const Tensor& tensor) const {
  return start(connections_, {tensor}, [&](Tensors& one) { return connections_->device->allreduce(one); });
}

Group::Wait Group::gather(const Tensor& whole, const Tensor& part) const {
  return start(connections_, {whole, part},
               [&](Tensors& two) { return connections_->device->_allgather_base(two[0], two[1]); });
}

Group::Wait Group::sum_and_scatter(const Tensor& part, const Tensor& whole) const {
  return start(connections_, {part, whole},
               [&](Tensors& two) { return connections_->device->_reduce_scatter_base(two[0], two[1]); });
}

Tensor Group::exchange(const Tensor& part) const {
  const Tensor whole = part.new_empty({size_ * part.numel()});
  start(connections_, {whole, part},
        [&](Tensors& two) { return connections_->host->_allgather_base(two[0], two[1]); })();
  return whole;
}

Shape Group::exchange(const Shape& numbers) const {
  if (!connections_) return numbers;
  const OnHost host;
  const Tensor all = exchange(at::tensor(numbers));
  return {all.const_data_ptr<int64_t>(), all.const_data_ptr<int64_t>() + all.numel()};
}

std::vector<std::string> Group::exchange(const std::string& text) const {
  if (!connections_) return {text};
  const OnHost host;
  const Shape lengths = exchange(Shape{std::ssize(text)});
  const int64_t longest = std::ranges::max(lengths);
  std::vector<std::string> texts(size_);
  if (longest == 0) return texts;
  const Tensor padded = at::zeros({longest}, at::kByte);
  std::ranges::copy(text, static_cast<char*>(padded.data_ptr()));
  const Tensor all = exchange(padded);
  for (int64_t i = 0; i < size_; ++i)
    texts[i].assign(static_cast<const char*>(all.const_data_ptr()) + i * longest, lengths[i]);
  return texts;
}

void Group::end_run(const std::exception& error) const {
  if (!connections_) exit_with({failed, message_of(error)});
  connections_->heartbeat->end_run({failed, message_of(error)});
}

}  // namespace gesso
