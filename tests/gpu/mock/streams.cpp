// Streams, events and graphs. MOCK_GPU_ORDER picks one of the orders that CUDA allows, and a program that waits
// wherever it must computes the same in each:
//
//   late   no work is done until something waits for it
//   early  the same on the default stream, while the others run ahead
//   now    all work is done when it is queued

#include <driver_types.h>

#include <deque>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "mock.h"

struct CUstream_st {
  std::deque<std::function<bool()>> queue;
  int64_t queued = 0, done = 0;
  int64_t awaited = 0;  ///< a second wait for the same work costs nothing, and is not counted
  double seconds = 0;   ///< that its work so far would have taken
};

struct CUevent_st {
  CUstream_st* stream = nullptr;
  int64_t position = 0;
  double seconds = 0;
  bool captured = false;
};

struct CUgraph_st {
  std::vector<std::function<bool()>> work;
  int64_t launches = 0;
};

struct CUgraphExec_st {
  std::shared_ptr<const CUgraph_st> graph;
  int64_t bytes = 0;
};

namespace mock {
namespace {

struct Streams {
  std::deque<CUstream_st> all{1};  ///< the first is the default stream
  Stream capturing = nullptr;
  std::unique_ptr<CUgraph_st> graph;
  bool invalidated = false;
  uint64_t captures = 0;
};

Streams& streams() {
  static auto* const only = new Streams();
  return *only;
}

thread_local Operation* operation = nullptr;
thread_local int queued_work = 0;  ///< how deep this thread is in it

/// The default stream goes by three small numbers.
Stream named(Stream stream) { return reinterpret_cast<uintptr_t>(stream) <= 2 ? &streams().all.front() : stream; }

bool advance(Stream stream, int64_t position) {
  const auto held = lock();
  for (; stream->done < position; ++stream->done) {
    ++queued_work;
    const bool done = context_error() != 0 || stream->queue.front()();
    --queued_work;
    if (!done) return false;
    stream->queue.pop_front();
  }
  return true;
}

int wait_for(Stream stream, int64_t position) {
  while (!advance(stream, position)) std::this_thread::sleep_for(std::chrono::microseconds(200));
  return fail(context_error());
}

int begin_work(Stream stream, double seconds) {
  if (context_error() != 0) return fail(context_error());
  const Streams& state = streams();
  if (state.capturing == stream && state.invalidated) return fail(cudaErrorStreamCaptureInvalidated);
  if (state.capturing != nullptr && state.capturing != stream) complain("work on another stream misses a capture");
  if (operation != nullptr) operation->stream = stream;
  stream->seconds += seconds;
  return cudaSuccess;
}

}  // namespace

Operation::Operation(std::string name) : name(std::move(name)) { operation = this; }
Operation::~Operation() { operation = nullptr; }
Operation* Operation::current() { return operation; }

void Operation::finish(Work values) const {
  if (stream == nullptr) return;
  count("calls of " + name);
  enqueue(stream, [values = std::move(values), costs = costs, name = name, launches = launches] {
    count("launches in " + name, launches);
    for (const auto& [kind, bytes, flops] : costs) {
      count("bytes in " + kind, bytes);
      count("flops in " + kind, flops);
    }
    values();
    return true;
  });
}

void enqueue(Stream stream, std::function<bool()> attempt) {
  const auto held = lock();
  stream = named(stream);
  if (streams().capturing == stream) return streams().graph->work.push_back(std::move(attempt));
  stream->queue.push_back(std::move(attempt));
  ++stream->queued;
  if (settings().order == "now" || (settings().order == "early" && stream != named(nullptr)))
    advance(stream, stream->queued);
}

int launch(Stream stream, double seconds) {
  const auto held = lock();
  if (operation == nullptr) complain("nothing computes the values of a kernel");
  if (operation != nullptr) {
    ++operation->launches;
    seconds += static_cast<double>(operation->int8_operations) / settings().card.int8_operations;
  }
  is_capturing(stream) ? void(++streams().graph->launches) : count("launches");
  return begin_work(named(stream), seconds);
}

int transfer(Stream stream, Work work, double seconds) {
  const auto held = lock();
  if (const int error = begin_work(named(stream), seconds)) return error;
  if (operation != nullptr) return cudaSuccess;
  enqueue(stream, [work = std::move(work)] {
    work();
    return true;
  });
  return cudaSuccess;
}

int synchronize(Stream stream) {
  if (is_capturing(stream)) return forbid_in_capture("the host waits for the stream");
  auto held = lock();
  stream = named(stream);
  const int64_t position = stream->queued;
  if (std::exchange(stream->awaited, position) < position) count("waits");
  held.unlock();
  return wait_for(stream, position);
}

int synchronize_all() {
  auto held = lock();
  count("waits");
  std::vector<CUevent_st> ends;
  for (CUstream_st& stream : streams().all) ends.push_back({&stream, stream.queued});
  held.unlock();
  for (const CUevent_st& end : ends) wait_for(end.stream, end.position);
  return fail(context_error());
}

void advance_all() {
  const auto held = lock();
  for (CUstream_st& stream : streams().all) advance(&stream, stream.queued);
}

bool is_in_queued_work() { return queued_work > 0; }
bool is_default(Stream stream) { return named(stream) == named(nullptr); }

bool is_capturing(Stream stream) {
  const auto held = lock();
  return streams().capturing == named(stream);
}

int forbid_in_capture(const std::string& what) {
  const auto held = lock();
  if (streams().capturing == nullptr) return cudaSuccess;
  if (!std::exchange(streams().invalidated, true)) complain("during a capture, " + what);
  return fail(cudaErrorStreamCaptureUnsupported);
}

// NOLINTBEGIN(readability-identifier-naming)
#pragma GCC visibility push(default)
extern "C" {

int cudaDeviceSynchronize() {
  const int error = forbid_in_capture("the host waits for the device");
  return error != cudaSuccess ? error : synchronize_all();
}
int cudaStreamSynchronize(Stream stream) { return synchronize(stream); }

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}
int cudaStreamCreateWithPriority(Stream* stream) {
  const auto held = lock();
  *stream = &streams().all.emplace_back();
  return cudaSuccess;
}

int cudaEventCreateWithFlags(CUevent_st** event) {
  *event = new CUevent_st();
  return fail(context_error());
}
int cudaEventDestroy(CUevent_st* event) {
  delete event;
  return cudaSuccess;
}
int cudaEventRecord(CUevent_st* event, Stream stream) {
  const auto held = lock();
  stream = named(stream);
  *event = {.stream = stream, .position = stream->queued, .seconds = stream->seconds, .captured = is_capturing(stream)};
  return fail(context_error());
}
int cudaEventRecordWithFlags(CUevent_st* event, Stream stream) { return cudaEventRecord(event, stream); }
int cudaEventSynchronize(const CUevent_st* event) {
  if (event->captured) return forbid_in_capture("the host waits for an event");
  count("waits");
  return event->stream != nullptr ? wait_for(event->stream, event->position) : cudaSuccess;
}
int cudaEventQuery(const CUevent_st* event) {
  const auto held = lock();
  if (event->captured) return forbid_in_capture("the host asks about an event");
  return event->stream == nullptr || event->stream->done >= event->position ? fail(context_error()) : cudaErrorNotReady;
}
int cudaEventElapsedTime(float* milliseconds, const CUevent_st* start, const CUevent_st* end) {
  *milliseconds = static_cast<float>(1000 * (end->seconds - start->seconds));
  return cudaSuccess;
}

int cudaStreamWaitEvent(Stream stream, const CUevent_st* event) {
  const auto held = lock();
  stream = named(stream);
  if (event->stream == nullptr || event->stream == stream) return cudaSuccess;
  if (event->captured || is_capturing(stream)) return forbid_in_capture("one stream waits for another");
  if (fault(stream == named(nullptr) ? "main-stream-does-not-wait" : "side-stream-does-not-wait")) return cudaSuccess;
  enqueue(stream, [awaited = *event] { return advance(awaited.stream, awaited.position); });
  return fail(context_error());
}

int cudaThreadExchangeStreamCaptureMode() { return cudaSuccess; }
int cudaStreamBeginCapture(Stream stream, int mode) {
  const auto held = lock();
  if (mode != cudaStreamCaptureModeRelaxed) complain("the mock knows only the rules of a relaxed capture");
  Streams& state = streams();
  state.capturing = named(stream);
  state.graph = std::make_unique<CUgraph_st>();
  state.invalidated = false;
  ++state.captures;
  return fail(context_error());
}
int cudaStreamEndCapture(Stream /*stream*/, CUgraph_st** graph) {
  const auto held = lock();
  Streams& state = streams();
  state.capturing = nullptr;
  count(state.invalidated ? "failed_captures" : "captures");
  *graph = state.invalidated ? nullptr : state.graph.release();
  return fail(state.invalidated ? cudaErrorStreamCaptureInvalidated : context_error());
}
int cudaStreamGetCaptureInfo(Stream stream, int* status, uint64_t* id) {
  const auto held = lock();
  const int inside = streams().invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  *status = is_capturing(stream) ? inside : cudaStreamCaptureStatusNone;
  if (id != nullptr) *id = streams().captures;
  return cudaSuccess;
}
int cudaStreamIsCapturing(Stream stream, int* status) { return cudaStreamGetCaptureInfo(stream, status, nullptr); }

int cudaGraphGetNodes(const CUgraph_st* graph, void* /*nodes*/, size_t* count) {
  *count = graph->work.size();
  return cudaSuccess;
}
int cudaGraphInstantiateWithFlags(CUgraphExec_st** executable, const CUgraph_st* graph) {
  constexpr int driver_550 = 12040;
  const int64_t bytes = graph->launches * (settings().driver_version < driver_550 ? 64 << 10 : 1 << 10);
  if (!take_outside_allocator(bytes)) return fail(cudaErrorMemoryAllocation);
  *executable = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph), bytes};
  return cudaSuccess;
}
int cudaGraphDestroy(CUgraph_st* graph) {
  delete graph;
  return cudaSuccess;
}
int cudaGraphExecDestroy(CUgraphExec_st* executable) {
  take_outside_allocator(-executable->bytes);
  delete executable;
  return cudaSuccess;
}
int cudaGraphLaunch(const CUgraphExec_st* executable, Stream stream) {
  count("replays");
  count("launches", executable->graph->launches);
  count("replayed launches", executable->graph->launches);
  return transfer(stream, [graph = executable->graph] {
    for (const auto& work : graph->work) work();
  });
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)

}  // namespace mock
