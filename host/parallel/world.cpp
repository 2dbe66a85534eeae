#include "parallel/world.h"

#include <gesso/error.h>
#include <gesso/kernel.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <bit>
#include <thread>

#include "parallel/connections.h"
#include "util/errors.h"
#include "util/signals.h"

namespace gesso {
namespace {

/// Where ranks fail in different ways, the later kind wins.
enum Kind : char { repeat = '1', out_of_memory, stopped, refusal, other };

/// Call it in a handler.
std::string packed_failure() {
  try {
    throw;
  } catch (const Repeat& error) {
    return concat(char{repeat}, error.what());
  } catch (const Stopped& stop) {
    return concat(char{stopped}, stop.signal);
  } catch (const std::exception& error) {
    if (is_out_of_memory(error)) return char{out_of_memory} + message_of(error);
    const Outcome outcome = outcome_of_exception();
    return char{outcome.status == refused ? refusal : other} + outcome.message;
  }
}

/// Nothing if no rank has failed.
std::exception_ptr unpacked(const std::vector<std::string>& failures) {
  const auto worst = std::ranges::max_element(failures, {}, [](const std::string& one) { return one[0]; });
  if (worst->empty()) return nullptr;
  const bool everywhere = std::ranges::count(failures, *worst) == std::ssize(failures);
  const std::string message = (everywhere ? "" : concat("On rank ", worst - failures.begin(), ": ")) + worst->substr(1);
  switch (worst->front()) {
    case repeat: return std::make_exception_ptr(Repeat(message));
    case out_of_memory: return std::make_exception_ptr(c10::OutOfMemoryError(message, nullptr));
    case stopped: return std::make_exception_ptr(Stopped(std::stoi(worst->substr(1))));
    case refusal: return std::make_exception_ptr(Error(message));
    default: return std::make_exception_ptr(std::runtime_error(message));
  }
}

}  // namespace

struct World::Links {
  Links(const Meeting& given, std::chrono::seconds timeout)
      : store(meet(given, timeout)), address(own_address(store, given)), heartbeat(store, given, timeout) {}

  StorePointer store;
  std::string address;
  Heartbeat heartbeat;
};

void World::run(const Meeting& meeting, std::chrono::seconds timeout,
                const std::function<void(const std::shared_ptr<World>&)>& work) {
  const auto world = std::make_shared<World>(meeting.place);
  world->links_ = std::make_shared<Links>(meeting, timeout);
  Outcome outcome;
  try {
    world->all_ = world->connect("world", meeting.place.rank, meeting.place.ranks, at::kCPU);
    work(world);
    world->together([] {});
  } catch (const std::exception&) {
    outcome = outcome_of_exception();
    if (!world->leads()) {
      std::this_thread::sleep_for(std::chrono::seconds(2));  // what went wrong on all ranks is for rank 0 to say
      if (!outcome.message.empty() && !outcome.message.starts_with("On rank "))
        outcome.message = concat("On rank ", meeting.place.rank, ": ", outcome.message);
    }
  }
  world->links_->heartbeat.end_run(outcome);
}

Group World::connect(const std::string& name, int64_t rank, int64_t size, at::Device device) {
  if (!links_ || size == 1) return {rank, size};
  if (connected_.contains(name)) return connected_.at(name);
  const auto part = [&](const char* backend) {
    return c10::make_intrusive<c10d::PrefixStore>(name + backend, links_->store);
  };
  const BackendPointer gloo =
      connect_gloo(part("/gloo"), static_cast<int>(rank), static_cast<int>(size), links_->address);
  const BackendPointer on_device =
      device.is_cuda() ? connect_nccl(part("/nccl"), static_cast<int>(rank), static_cast<int>(size), device) : gloo;
  if (device.is_cuda()) links_->heartbeat.watch(on_device);
  return connected_[name] = {rank, size,
                             std::make_shared<Group::Connections>(Group::Connections{
                                 .host = gloo, .device = on_device, .heartbeat = &links_->heartbeat})};
}

World::Mesh World::connect_mesh(int64_t shard_ranks, at::Device device) {
  const int64_t shard = place_.rank % shard_ranks;
  const int64_t replica = place_.rank / shard_ranks;
  const Group all = connect("all", place_.rank, place_.ranks, device);
  const auto some = [&](const std::string& name, int64_t rank, int64_t size) {
    return size == place_.ranks ? all : connect(name, rank, size, device);
  };
  return {.all = all,
          .shards = some(concat("replica-", replica), shard, shard_ranks),
          .replicas = some(concat("shard-", shard), replica, place_.ranks / shard_ranks)};
}

void World::connect_gpus(int64_t shard_ranks, at::Device device) {
  connect_mesh(shard_ranks, device);
  gpus_connected_ = true;
}

const World::Mesh& World::mesh(int64_t shard_ranks, at::Device device) {
  return mesh_ ? *mesh_ : mesh_.emplace(connect_mesh(shard_ranks, device));
}

void World::together(const std::function<void()>& work) {
  if (!links_) return work();
  std::string failure;
  try {
    work();
  } catch (const std::exception& error) {
    if (ends_the_device(error)) throw;
    failure = packed_failure();
  }
  links_->heartbeat.require_sound_gpu_links();
  if (const std::exception_ptr found = unpacked(all_.exchange(failure)))
    std::rethrow_exception(shared_failure_ = found);
}

void World::on_leader(const std::function<void()>& work) {
  together([&] {
    if (leads()) work();
  });
}

double World::sum(double own) const {
  double total = 0;
  for (const int64_t bits : all_.exchange(Shape{std::bit_cast<int64_t>(own)})) total += std::bit_cast<double>(bits);
  return total;
}

int World::agreed_stop_signal() const {
  return static_cast<int>(std::ranges::max(all_.exchange(Shape{stop_signal()})));
}

}  // namespace gesso
