#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace gesso {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

/// A bar with the rate and the time left on a terminal. Anywhere else, and in the log, a plain line now and then.
class Progress {
 public:
  Progress(std::string label, int64_t done, int64_t total);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void advance(const std::string& detail = "", int64_t count = 1);

 private:
  std::string label_;
  int64_t first_, done_, total_;
  Stopwatch elapsed_, since_line_, since_bar_;
};

}  // namespace gesso
