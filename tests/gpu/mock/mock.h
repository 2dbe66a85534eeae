#pragma once

#include <gesso/api.h>

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

struct CUstream_st;

/// A GPU for tests, which is preloaded in place of NVIDIA's driver, runtime and libraries. LibTorch's CUDA host code
/// and its allocators run as they are, and the CPU computes the values. docs/contributing.md lists its variables.
namespace mock {

using Stream = CUstream_st*;
using Work = std::function<void()>;

inline constexpr int64_t mebibyte = 1 << 20;

struct Card {
  std::string_view name;
  int capability, processors, shared_kibibytes;
  int64_t bytes;
  /// In a second. They only drive the clock that events read.
  double flops, int8_operations, bus_bytes;
};

struct Settings {
  Card card;
  int gpus, driver_version;
  size_t cudnn_version;  ///< 0 for that of the library
  int64_t most_pinned_bytes;
  std::string order;
  bool hollow;
};

const Settings& settings();

/// Guards all state. Queued work runs under it.
std::unique_lock<std::recursive_mutex> lock();

/// Whether MOCK_GPU_FAULT names this fault, and its time has come. With `once`, only the first such call says yes.
GESSO_API bool fault(std::string_view name, bool once = false);
/// A fault's time is counted in these: as they are launched, or for a fault in queued work as they are done.
GESSO_API void count_optimizer_launch();
GESSO_API void count_optimizer_work();
bool is_in_queued_work();

/// These go to the file that MOCK_GPU_RECORD names.
GESSO_API void count(const std::string& key, int64_t amount = 1);
void count_at_least(const std::string& key, int64_t value);
/// Prints what CUDA forbids, or what the mock cannot do. Tests fail on any such line.
void complain(const std::string& text);

/// In a hollow run, work on more bytes than this is not done, so that a full-size model takes no memory or time.
GESSO_API bool is_skipped(int64_t bytes);
bool is_pinned(const void* address);
/// For what the driver and the libraries hold outside LibTorch's allocator. Returns whether there is room.
bool take_outside_allocator(int64_t bytes);

/// Makes `code` the thread's last error, unless it is 0, and returns it.
int fail(int code);
/// As after an illegal address: every later call fails with `code`, and no more work is done.
GESSO_API void end_context(int code);
/// 0 while the context lives.
int context_error();

/// What a call would cost a real card. It goes to the record each time that the call's work is done.
struct Cost {
  /// "products", "8-bit products", "attention forward" and "attention backward" wait for arithmetic. "adapters",
  /// "joins", "8-bit", "widening", "optimizer" and "rows" wait for memory.
  std::string kind = "rows";
  int64_t bytes = 0, flops = 0;
};

/// The host code of an op or a kernel. What it launches, copies and fills does nothing, and `finish` stands for it all.
class GESSO_API Operation {
 public:
  explicit Operation(std::string name);
  ~Operation();
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;

  /// The one that this thread is in, or null.
  static Operation* current();

  /// Queues `values` on the stream that the host code has used, if it has used one.
  void finish(Work values) const;

  std::string name;
  Stream stream = nullptr;
  int64_t launches = 0;
  int64_t int8_operations = 0;  ///< of a kernel of Gesso's own, for the stream's clock
  std::vector<Cost> costs;
  int64_t workspace_bytes = 0;  ///< what cuDNN asks for
};

/// A kernel, which takes this long on the stream's clock. Returns a CUDA error, as these all do.
int launch(Stream stream, double seconds = 0);
/// A copy or a fill. Inside an `Operation`, `work` is left out.
int transfer(Stream stream, Work work, double seconds = 0);
/// Work that returns false for as long as it cannot be done, and holds up the stream until then.
void enqueue(Stream stream, std::function<bool()> attempt);
int synchronize(Stream stream);
int synchronize_all();
/// Does all the work that can be done now.
void advance_all();

bool is_capturing(Stream stream);
bool is_default(Stream stream);
/// Invalidates the capture that is under way, if there is one.
int forbid_in_capture(const std::string& what);

}  // namespace mock
