#include "kept_results.h"

#include <utility>

#include "kernel_call.h"

namespace gesso {
namespace {

thread_local KeptResults* in_use = nullptr;

template <class Measure>
int64_t total(const Tensors& tensors, const Measure& measure) {
  int64_t sum = 0;
  for (const Tensor& tensor : tensors) sum += tensor.defined() ? static_cast<int64_t>(measure(tensor)) : 0;
  return sum;
}

int64_t versions_of(const Tensors& tensors) {
  return total(tensors, [](const Tensor& x) { return x._version(); });
}

}  // namespace

KeptResults::InUse::InUse(KeptResults* results) : outer_(std::exchange(in_use, results)) {}
KeptResults::InUse::~InUse() { in_use = outer_; }

Tensors KeptResults::results_of(const std::function<Tensors()>& compute) {
  KernelCall current = KernelCall::current();
  if (current.active) current.signature.pop_back();  // whether gradients are recorded
  const std::pair<const void*, Shape> call(current.active.get(), current.signature);
  if (!second_run_) {
    Tensors results = compute();
    Entry& entry = entries_.emplace_back(Entry{.call = call});
    if (total(results, [](const Tensor& x) { return x.nbytes(); }) > most_bytes_) return results;
    for (const Tensor& result : results) entry.results.push_back(result.defined() ? result.detach() : result);
    entry.versions = versions_of(entry.results);
    return results;
  }
  // After a kernel's failure the two runs can differ, and nothing from there on is known to match.
  if (!entries_.empty() && entries_.front().call != call) entries_.clear();
  if (entries_.empty()) return compute();
  const Entry entry = std::move(entries_.front());
  entries_.pop_front();
  return entry.results.empty() || versions_of(entry.results) != entry.versions ? compute() : entry.results;
}

Tensors worth_keeping(const std::function<Tensors()>& compute) {
  return in_use != nullptr ? in_use->results_of(compute) : compute();
}

}  // namespace gesso
