#pragma once

#include <gesso/strategy.h>

namespace fused {

/// Times the ways of doing one job, and remembers the fastest in a file for this device and these libraries.
class Tuner {
 public:
  struct Candidate {
    std::string name;
    std::function<void()> run;
  };

  explicit Tuner(const gesso::Platform& platform);

  /// The index of the fastest. `job` must name all that their speed depends on. One that throws is never chosen,
  /// and the choice then holds for this process only.
  size_t choose(const std::string& job, const std::vector<Candidate>& candidates);

 private:
  double seconds_for(const Candidate& candidate) const;

  at::Device device_;
  std::filesystem::path file_;
  std::map<std::string, std::string> choices_;
};

}  // namespace fused
