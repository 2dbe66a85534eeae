#pragma once

#include <gesso/strategy.h>

#include "files/paths.h"
#include "util/place.h"

namespace gesso {

struct Card;

/// The device that a config names. It may be one that this machine lacks, to plan for another machine.
class Device {
 public:
  /// "auto", "cpu", "cuda" or "cuda:N". Each rank of a machine gets a GPU of its own.
  explicit Device(const std::string& name = "cpu", const Place& place = {});
  /// A GPU of that model in another machine, whatever this one has.
  Device(const Card& card, const Place& place) : device_(at::kCUDA, 0), place_(place), named_(&card) {}

  at::Device get() const { return device_; }
  /// The card that was named in place of this machine's device, or null.
  const Card* named_card() const { return named_; }
  /// That one, or the table's row for a GPU that is present. Null if there is none.
  const Card* card() const;
  /// Its model. Empty for a GPU that is neither present nor named.
  std::string name() const;
  bool present() const;
  void require_present() const;
  /// The GPU's UUID, if its machine has more ranks than this one sees GPUs, so that another rank may have it too.
  std::string doubtful_uuid() const;

  /// The type for `train.precision`: a type's name, or nothing for the best that the device has.
  at::ScalarType compute_type(const std::optional<std::string>& precision) const;

  Platform platform(at::ScalarType type, const fs::path& cache_folder) const;

  /// The free memory less a margin. Nothing for a GPU that is neither present nor named.
  std::optional<int64_t> usable_bytes() const;

  /// Makes it the device that work goes to. Past the budget, allocating throws c10::OutOfMemoryError, so that a driver
  /// cannot spill into RAM. An `Error` if it is not present.
  void activate(std::optional<int64_t> budget = {}) const;

  /// Waits for queued work.
  void synchronize() const;
  /// The least of a few runs, by the device's own clock.
  double seconds_for(const std::function<void()>& work) const;
  /// Of the tensors; and of all that a GPU's allocator has held for them.
  int64_t peak_bytes() const;
  int64_t peak_reserved_bytes() const;
  void restart_peak() const;
  void release_unused() const;

 private:
  bool may_see_only_its_own() const;
  /// 0 if it is not known.
  int capability() const;

  at::Device device_ = at::kCPU;
  Place place_;
  const Card* named_ = nullptr;
};

/// Those that LibTorch can use.
int64_t gpu_count();

/// What the system could give without swapping, within the limit of the container or the job, less a margin.
int64_t usable_host_bytes();

/// From now on LibTorch takes only kernels that give the same bits each time, and throws where it has none.
void make_deterministic();

/// The type of the VAE and the frozen text encoders. SDXL's VAE, T5 and the language models overflow in fp16.
inline at::ScalarType type_for_encoders(at::ScalarType compute) { return compute == at::kHalf ? at::kFloat : compute; }

/// "fp32", "fp16" or "bf16", both ways.
at::ScalarType type_named(const std::string& name);
std::string name_of(at::ScalarType type);

}  // namespace gesso
