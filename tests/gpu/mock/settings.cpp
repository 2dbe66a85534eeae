// What the environment asks of the mock, and the record that it leaves.

#include <nlohmann/json.hpp>
#include <unistd.h>

#include <array>
#include <atomic>
#include <fstream>
#include <iostream>

#include "mock.h"

namespace mock {
namespace {

constexpr std::array cards{Card{"NVIDIA H100 80GB HBM3", 90, 132, 228, 81090 * mebibyte, 7e14, 6e14, 5e10},
                           Card{"NVIDIA GeForce RTX 4090", 89, 128, 100, 24110 * mebibyte, 1.55e14, 5e14, 2.4e10},
                           Card{"NVIDIA GeForce RTX 3060", 86, 28, 100, 11920 * mebibyte, 2.5e13, 1e14, 2.4e10},
                           Card{"Tesla T4", 75, 40, 64, 14914 * mebibyte, 4e13, 8e13, 1.2e10}};

std::string variable(const char* name, const char* fallback = "") {
  const char* value = std::getenv(name);
  return value != nullptr ? value : fallback;
}

int64_t number(const char* name, int64_t fallback) {
  return variable(name).empty() ? fallback : std::stoll(variable(name));
}

Card chosen_card() {
  for (Card card : cards) {
    if (card.name.find(variable("MOCK_GPU")) == std::string_view::npos) continue;
    card.bytes = number("MOCK_GPU_MIB", card.bytes / mebibyte) * mebibyte;
    card.bus_bytes = static_cast<double>(number("MOCK_GPU_BUS", static_cast<int64_t>(card.bus_bytes)));
    return card;
  }
  std::cerr << "MOCK_GPU must be H100, 4090, 3060 or T4.\n";
  std::abort();
}

std::atomic<int64_t> optimizer_launches = 0, optimizer_work = 0;

// LibTorch calls the mock before its statics are made and after they are destroyed, so all state is on the heap.
std::map<std::string, int64_t>& counts() {
  static auto* const all = new std::map<std::string, int64_t>();
  return *all;
}

}  // namespace

const Settings& settings() {
  static const auto* const read = new Settings{.card = chosen_card(),
                                               .gpus = static_cast<int>(number("MOCK_GPU_COUNT", 1)),
                                               .driver_version = static_cast<int>(number("MOCK_GPU_DRIVER", 13000)),
                                               .cudnn_version = static_cast<size_t>(number("MOCK_GPU_CUDNN", 0)),
                                               .most_pinned_bytes = number("MOCK_GPU_PINNED_MIB", mebibyte) * mebibyte,
                                               .order = variable("MOCK_GPU_ORDER", "late"),
                                               .hollow = number("MOCK_GPU_HOLLOW", 0) != 0};
  return *read;
}

std::unique_lock<std::recursive_mutex> lock() {
  static auto* const mutex = new std::recursive_mutex();
  return std::unique_lock(*mutex);
}

bool fault(std::string_view name, bool once) {
  static const auto* const planted = new std::string(variable("MOCK_GPU_FAULT"));
  static std::atomic<bool> spent = false;
  if (name != *planted ||
      (is_in_queued_work() ? optimizer_work : optimizer_launches) < number("MOCK_GPU_FAULT_AFTER", 0))
    return false;
  if (number("RANK", 0) != number("MOCK_GPU_FAULT_RANK", 0) || (once && spent.exchange(true))) return false;
  count("faults");
  return true;
}

void count_optimizer_launch() { ++optimizer_launches; }
void count_optimizer_work() { ++optimizer_work; }

void count(const std::string& key, int64_t amount) {
  const auto held = lock();
  counts()[key] += amount;
}

void count_at_least(const std::string& key, int64_t value) {
  const auto held = lock();
  counts()[key] = std::max(counts()[key], value);
}

void complain(const std::string& text) {
  const Operation* operation = Operation::current();
  std::cerr << "mock GPU: " + text + (operation != nullptr ? " in " + operation->name : "") + "\n";
}

}  // namespace mock

/// For a program that wants the counts of a part of its run. The text lasts until the next call.
extern "C" GESSO_API const char* mock_gpu_record() {
  static auto* const text = new std::string();
  const auto held = mock::lock();
  mock::advance_all();
  return (*text = nlohmann::json(mock::counts()).dump()).c_str();
}

// Gesso always ends through this.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" GESSO_API void _Exit(int status) noexcept {
  const auto held = mock::lock();
  if (const std::string folder = mock::variable("MOCK_GPU_RECORD"); !folder.empty() && !mock::counts().empty())
    std::ofstream(folder + "/rank-" + mock::variable("RANK", "0") + ".json") << nlohmann::json(mock::counts());
  _exit(status);
}
