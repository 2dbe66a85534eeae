#include "memory/device.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <c10/core/Event.h>
#include <gesso/error.h>
#include <gesso/runtime/gpu_faults.h>
#include <gesso/version.h>

#include <fstream>

#include "memory/cards.h"
#include "memory/driver.h"
#include "memory/gpu_allocator.h"
#include "memory/pool.h"
#include "util/progress.h"
#include "util/system.h"
#include "util/text.h"

namespace gesso {
namespace {

constexpr std::array<std::pair<std::string_view, at::ScalarType>, 3> type_names{
    {{"fp32", at::kFloat}, {"fp16", at::kHalf}, {"bf16", at::kBFloat16}}};

void require_no_fault(const std::string& fault) {
  if (!fault.empty())
    fail("This machine has a GPU that cannot be used: ", fault, ". To train on the CPU, pass --device cpu.");
}

std::string processor_name() {
  std::ifstream cpuinfo("/proc/cpuinfo");
  for (std::string line; std::getline(cpuinfo, line);) {
    if (line.starts_with("model name")) return std::string(trim(line.substr(line.find(':') + 1)));
  }
  return "CPU";
}

/// Room for the libraries' own memory, which no allocator counts.
constexpr int64_t margin = int64_t{512} << 20;
/// What CUDA's context is taken to need on a card that is not here.
constexpr int64_t context_bytes = int64_t{400} << 20;

}  // namespace

int64_t gpu_count() { return at::hasCUDA() ? at::detail::getCUDAHooks().deviceCount() : 0; }

int64_t usable_host_bytes() {
  int64_t available = std::numeric_limits<int64_t>::max();
  std::ifstream meminfo("/proc/meminfo");
  for (std::string word; meminfo >> word;) {
    if (word == "MemAvailable:" && meminfo >> available) available *= 1024;
  }
  available = std::min(available, cgroup_memory_limit().value_or(available));
  return available - std::max(margin, available / 20);
}

Device::Device(const std::string& name, const Place& place) : place_(place) {
  if (name == "auto" && gpu_count() == 0) require_no_fault(driver::why_unusable());
  if (name == "cpu" || (name == "auto" && gpu_count() == 0)) return;
  const std::string index = name == "auto" || name == "cuda" ? "0" : (name.starts_with("cuda:") ? name.substr(5) : "");
  if (index.empty() || index.size() > 2 || index.find_first_not_of("0123456789") != std::string::npos) {
    fail("The device \"", name, "\" is not known. Use auto, cpu, cuda, or cuda:1 for the second GPU.");
  }
  if (name.starts_with("cuda:") && place.local_ranks > 1) {
    fail("train.device is \"", name, "\", but this machine has ", place.local_ranks,
         " ranks, which each need a GPU. Use \"cuda\", and choose the GPUs with CUDA_VISIBLE_DEVICES.");
  }
  const int64_t own = may_see_only_its_own() ? place.local_rank % gpu_count() : std::min<int64_t>(place.local_rank, 99);
  device_ = at::Device(at::kCUDA, static_cast<at::DeviceIndex>(std::stoi(index) + own));
}

// Slurm hides the other tasks' GPUs under --gpus-per-task and --gpu-bind, and no variable says so in every version.
bool Device::may_see_only_its_own() const {
  const bool under_slurm = !variable("SLURM_LOCALID").empty() || !variable("SLURM_GPUS_PER_TASK").empty();
  return under_slurm && gpu_count() > 0 && gpu_count() < place_.local_ranks;
}

std::string Device::doubtful_uuid() const {
  return device_.is_cuda() && may_see_only_its_own() ? driver::uuid(device_.index()) : "";
}

bool Device::present() const { return device_.is_cpu() || (named_ == nullptr && device_.index() < gpu_count()); }

const Card* Device::card() const { return device_.is_cuda() && present() ? find_card(name()) : named_; }

std::string Device::name() const {
  if (!present()) return named_ != nullptr ? named_->title : "";
  return device_.is_cpu() ? processor_name() : driver::describe(device_.index()).name;
}

int Device::capability() const {
  if (named_ != nullptr) return named_->capability;
  return device_.is_cuda() && present() ? driver::describe(device_.index()).capability : 0;
}

at::ScalarType Device::compute_type(const std::optional<std::string>& precision) const {
  if (device_.is_cpu()) return type_named(precision.value_or("fp32"));
  const bool capable = capability() == 0 || capability() >= 80;
  if (precision == "bf16" && !capable) {
    fail("train.precision is bf16, but ", named_ != nullptr ? "the " + name() : device_.str(),
         " is older than Ampere and has no bf16. Use \"fp16\".");
  }
  return type_named(precision.value_or(capable ? "bf16" : "fp16"));
}

Platform Device::platform(at::ScalarType type, const fs::path& cache_folder) const {
  Platform platform{.device = device_,
                    .type = type,
                    .capability = capability(),
                    .description = "LibTorch " GESSO_LIBTORCH_VERSION,
                    .cache_folder = cache_folder};
  if (device_.is_cpu()) {
    platform.description += concat(" ", processor_name(), " ", at::get_num_threads(), " threads");
  } else if (present()) {
    const driver::Gpu gpu = driver::describe(device_.index());
    platform.description += concat(" ", gpu.name, " driver ", gpu.driver_version, " CUDA " GESSO_CUDA_MAJOR " cuDNN ",
                                   at::detail::getCUDAHooks().versionRuntimeCuDNN());
  }
  return platform;
}

std::optional<int64_t> Device::usable_bytes() const {
  if (named_ != nullptr) return named_->vram - context_bytes - margin;
  if (!present()) return std::nullopt;
  if (device_.is_cpu()) return usable_host_bytes() / place_.local_ranks;
  return driver::memory(device_.index()).free - margin;
}

void Device::require_present() const {
  if (device_.is_cpu()) return;
  if (present()) return require_no_fault(driver::why_unsuited(driver::describe(device_.index())));
  if (gpu_count() == 0) require_no_fault(driver::why_unusable());
  fail(place_.local_ranks > 1 ? concat("This machine is to run ", place_.local_ranks, " ranks")
                              : concat("The device is ", device_),
       ", but LibTorch finds ", counted(gpu_count(), "GPU"), " here. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or ",
       place_.local_ranks > 1 ? "lower --nproc." : "use --device cpu.");
}

void Device::activate(std::optional<int64_t> budget) const {
  require_present();
  if (device_.is_cpu()) return pool::install(budget.value_or(std::numeric_limits<int64_t>::max()));
  driver::preload_runtime_compiler();
  const auto total = static_cast<double>(driver::memory(device_.index()).total);
  gpu_allocator::start(device_.index(), budget ? std::clamp(static_cast<double>(*budget) / total, 0.0, 1.0) : 1);
  watch_gpu(device_.index());
  at::globalContext().setAllowTF32CuDNN(false);  // fp32 means fp32
}

void make_deterministic() {
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  at::globalContext().setDeterministicCuDNN(true);
  at::globalContext().setDeterministicFillUninitializedMemory(false);
}

void Device::synchronize() const {
  if (device_.is_cuda()) at::accelerator::synchronizeDevice(device_.index());
}

double Device::seconds_for(const std::function<void()>& work) const {
  const auto once = [&] {
    const Stopwatch watch;
    if (device_.is_cpu()) {
      work();
      return watch.seconds();
    }
    c10::Event start(at::kCUDA, c10::EventFlag::BACKEND_DEFAULT);
    c10::Event end(at::kCUDA, c10::EventFlag::BACKEND_DEFAULT);
    start.record(at::accelerator::getCurrentStream(device_.index()));
    work();
    end.record(at::accelerator::getCurrentStream(device_.index()));
    end.synchronize();
    return start.elapsedTime(end) / 1000;
  };
  return std::max(1e-6, std::min({once(), once(), once(), once()}));
}

int64_t Device::peak_reserved_bytes() const {
  return at::accelerator::getDeviceStats(device_.index()).reserved_bytes[0].peak;
}

int64_t Device::peak_bytes() const {
  return device_.is_cpu() ? pool::peak_bytes()
                          : at::accelerator::getDeviceStats(device_.index()).allocated_bytes[0].peak;
}

void Device::restart_peak() const {
  device_.is_cpu() ? pool::restart_peak() : at::accelerator::resetPeakStats(device_.index());
}

void Device::release_unused() const { device_.is_cpu() ? pool::release_unused() : at::accelerator::emptyCache(); }

at::ScalarType type_named(const std::string& name) {
  return std::ranges::find(type_names, name, [](const auto& entry) { return entry.first; })->second;
}

std::string name_of(at::ScalarType type) {
  return std::string(std::ranges::find(type_names, type, [](const auto& entry) { return entry.second; })->first);
}

}  // namespace gesso
