#include "util/progress.h"

#include <gesso/error.h>
#include <gesso/runtime/log_sinks.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>

#include "util/text.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

constexpr double seconds_between_lines = 10;
constexpr double seconds_between_bars = 0.1;

/// It must not wrap, or it could not be redrawn.
void draw_bar(const std::string& label, double share, const std::string& figures) {
  winsize window{};
  const int64_t columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0 ? window.ws_col - 1 : 79;
  const int64_t length = std::min<int64_t>(30, columns - std::ssize(label) - std::ssize(figures) - 2);
  if (length < 5) return log::status(concat(label, " ", figures).substr(0, columns));
  std::string bar;
  for (int64_t i = 0; i < length; ++i)
    bar += static_cast<double>(i + 1) <= share * static_cast<double>(length) ? "█" : "░";
  log::status(concat(label, " ", bar, " ", figures));
}

}  // namespace

Progress::Progress(std::string label, int64_t done, int64_t total)
    : label_(std::move(label)), first_(done), done_(done), total_(total) {
  if (log::interactive() && done < total)
    draw_bar(label_, static_cast<double>(done) / static_cast<double>(total), concat(done, "/", total));
}

Progress::~Progress() { log::status(""); }

void Progress::advance(const std::string& detail, int64_t count) {
  note_progress();
  done_ += count;
  const bool last = done_ == total_;
  const double each = elapsed_.seconds() / static_cast<double>(done_ - first_);
  const std::string figures =
      concat(done_, "/", total_, "  ",
             each >= 1 ? with_digits(each, 3) + " s each" : with_digits(1 / each, each < 1e-3 ? 6 : 3) + "/s", "  ",
             detail, detail.empty() ? "" : "  ",
             last ? "took " + format_duration(elapsed_.seconds())
                  : format_duration(each * static_cast<double>(total_ - done_)) + " left");

  if (last) log::status("");
  if (last || done_ == first_ + count || since_line_.seconds() >= seconds_between_lines) {
    (log::interactive() && !last ? log::record : log::info)(label_ + " " + figures);
    since_line_ = {};
  }
  if (!last && log::interactive() && since_bar_.seconds() >= seconds_between_bars) {
    draw_bar(label_, static_cast<double>(done_) / static_cast<double>(total_), figures);
    since_bar_ = {};
  }
}

}  // namespace gesso
