#include "tuner.h"

#include <ATen/DeviceAccelerator.h>

#include <chrono>
#include <fstream>

namespace fused {

using namespace gesso;

Tuner::Tuner(const Platform& platform) : device_(platform.device) {
  std::string name = platform.description;
  std::ranges::replace_if(name, [](unsigned char letter) { return std::isalnum(letter) == 0 && letter != '.'; }, '-');
  file_ = platform.cache_folder / "autotune" / (name + ".tsv");
  std::ifstream known(file_);
  for (std::string line; std::getline(known, line);) {
    if (const size_t tab = line.find('\t'); tab != std::string::npos)
      choices_[line.substr(0, tab)] = line.substr(tab + 1);
  }
}

/// The best of a few runs, after one that lets the library prepare.
double Tuner::seconds_for(const Candidate& candidate) const {
  constexpr int most_runs = 8;
  constexpr double enough_seconds = 0.1;
  const auto once = [&] {
    const auto start = std::chrono::steady_clock::now();
    candidate.run();
    if (device_.is_cuda()) at::accelerator::synchronizeDevice(device_.index());
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  try {
    once();
    double best = INFINITY;
    double total = 0;
    for (int run = 0; run < most_runs && (run < 2 || total < enough_seconds); ++run) {
      const double seconds = once();
      best = std::min(best, seconds);
      total += seconds;
    }
    return best;
  } catch (const std::exception& error) {
    if (ends_the_device(error)) throw;
    return INFINITY;
  }
}

size_t Tuner::choose(const std::string& job, const std::vector<Candidate>& candidates) {
  if (candidates.size() == 1) return 0;
  if (const auto known = std::ranges::find(candidates, choices_[job], &Candidate::name); known != candidates.end())
    return known - candidates.begin();

  std::vector<double> seconds;
  std::ranges::transform(candidates, std::back_inserter(seconds),
                         [&](const Candidate& one) { return seconds_for(one); });
  const size_t best = std::ranges::min_element(seconds) - seconds.begin();
  choices_[job] = candidates[best].name;
  // What made a candidate fail, such as a lack of memory, may not hold in the next run.
  if (!std::isfinite(std::ranges::max(seconds))) return best;
  // A line is appended in one write, so runs can share the file. If it cannot be written, the next run times again.
  std::error_code ignored;
  std::filesystem::create_directories(file_.parent_path(), ignored);
  std::ofstream(file_, std::ios::app) << concat(job, '\t', candidates[best].name, '\n');
  return best;
}

}  // namespace fused
