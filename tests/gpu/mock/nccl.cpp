// NCCL between the processes of one machine, which pass their buffers through files. A collective holds up its stream
// until every rank has come to it.

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <span>
#include <thread>
#include <vector>

#include "mock.h"

namespace mock {
namespace {

namespace fs = std::filesystem;

enum Result : uint8_t { success, cuda_error, system_error, remote_error = 6 };
constexpr int float32 = 7;
constexpr int64_t buffer_bytes = 300 * mebibyte;

/// It holds the path of a folder that all ranks see.
struct UniqueId {
  std::array<char, 128> path;
};

struct Communicator {
  fs::path folder;
  int rank, ranks;
  int64_t calls = 0;
  bool connected = false;
  std::atomic<bool> broken = false, aborted = false;

  fs::path file(int64_t call, int of) const { return folder / (std::to_string(call) + "-" + std::to_string(of)); }
};

const char* last_error = "";

/// Like the real one, it takes its buffers at the first collective.
int connect(Communicator& own) {
  if (own.connected) return success;
  if (fault("small-shm")) {
    last_error = "Error while creating shared memory segment /dev/shm/nccl-mock (size 9637888)";
    return system_error;
  }
  own.connected = take_outside_allocator(buffer_bytes);
  if (!own.connected) last_error = "Cuda failure 2 'out of memory'";
  return own.connected ? success : cuda_error;
}

/// `take` gets each rank's bytes in turn.
int exchange(Communicator& own, const char* from, size_t bytes, Stream stream,
             const std::function<void(int, const char*)>& take) {
  if (const int error = connect(own)) return error;
  count("collectives");
  if (fault("network")) own.broken = true;
  const int64_t call = own.calls++;
  transfer(stream, [&own, call, from, bytes] {
    if (own.broken) return;
    const fs::path file = own.file(call, own.rank);
    std::ofstream(file.string() + ".new").write(from, static_cast<std::streamsize>(bytes));
    fs::rename(file.string() + ".new", file);
  });
  enqueue(stream, [&own, call, bytes, take] {
    for (int rank = 0; rank < own.ranks; ++rank) {
      if (!fs::exists(own.file(call, rank))) return own.aborted.load();
    }
    std::vector<char> theirs(bytes);
    for (int rank = 0; rank < own.ranks; ++rank) {
      std::ifstream(own.file(call, rank)).read(theirs.data(), std::ssize(theirs));
      take(rank, theirs.data());
    }
    if (call > 0) fs::remove(own.file(call - 1, own.rank));  // all have read it, since all have come to this one
    return true;
  });
  return success;
}

/// Sums `to.size()` values, from `first` on, of the `total` that each rank has.
int sum(Communicator& own, const char* from, size_t total, size_t first, std::span<float> to, int type, Stream stream) {
  if (type != float32) complain("the mock sums only fp32");
  return exchange(own, from, total * sizeof(float), stream, [=](int rank, const char* bytes) {
    const float* values = reinterpret_cast<const float*>(bytes) + first;
    for (size_t i = 0; i < to.size(); ++i) to[i] = (rank == 0 ? 0 : to[i]) + values[i];
  });
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
#pragma GCC visibility push(default)
extern "C" {

int ncclGetUniqueId(UniqueId* id) {
  *id = {};
  (fs::temp_directory_path() / "nccl-XXXXXX").string().copy(id->path.data(), id->path.size() - 1);
  return mkdtemp(id->path.data()) != nullptr ? success : system_error;
}

int ncclCommInitRankConfig(Communicator** own, int ranks, UniqueId id, int rank) {
  *own = new Communicator{.folder = id.path.data(), .rank = rank, .ranks = ranks};
  // Another rank may need this one's late work while this one's host waits for something else.
  std::thread([] {
    for (;; advance_all()) std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }).detach();
  return success;
}

int ncclGroupStart() { return success; }
int ncclGroupEnd() { return success; }
const char* ncclGetLastError() { return last_error; }

int ncclCommGetAsyncError(const Communicator* own, int* error) {
  *error = own->broken ? remote_error : success;
  return success;
}
int ncclCommAbort(Communicator* own) {
  count("aborts");
  own->aborted = true;
  return success;
}

int ncclAllReduce(const char* from, float* to, size_t values, int type, int /*sum*/, Communicator* own, Stream stream) {
  return sum(*own, from, values, 0, {to, values}, type, stream);
}
int ncclReduceScatter(const char* from, float* to, size_t values, int type, int /*sum*/, Communicator* own,
                      Stream stream) {
  return sum(*own, from, values * own->ranks, values * own->rank, {to, values}, type, stream);
}
int ncclAllGather(const char* from, char* to, size_t bytes, int type, Communicator* own, Stream stream) {
  if (type > 1) complain("the mock gathers only bytes");
  return exchange(*own, from, bytes, stream,
                  [=](int rank, const char* theirs) { std::copy_n(theirs, bytes, to + rank * bytes); });
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)

}  // namespace mock
