#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>

#include "util/json.h"

namespace gesso {

/// Posts JSON from a thread of its own, so a server that hangs or fails costs the run nothing but one warning.
class Webhook {
 public:
  explicit Webhook(std::string url);

  /// If many are waiting, the oldest is dropped.
  void post(const Json& message) const;
  /// Gives those that wait a few seconds to leave.
  void finish() const;

 private:
  struct Outbox {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::string> bodies;
    bool sending = false;
  };

  static void send_all(const std::string& url, const std::shared_ptr<Outbox>& outbox);

  std::shared_ptr<Outbox> outbox_ = std::make_shared<Outbox>();
};

}  // namespace gesso
