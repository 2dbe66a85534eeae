#include "report/webhook.h"

#include <gesso/log.h>

#include <thread>

#include "hub/http.h"

namespace gesso {
namespace {

constexpr size_t most_waiting = 32;
constexpr int64_t seconds_for_one = 10;
constexpr std::chrono::seconds wait_at_the_end{5};

}  // namespace

Webhook::Webhook(std::string url) { std::thread(send_all, std::move(url), outbox_).detach(); }

void Webhook::post(const Json& message) const {
  const std::scoped_lock lock(outbox_->mutex);
  if (outbox_->bodies.size() == most_waiting) outbox_->bodies.pop_front();
  outbox_->bodies.push_back(to_text(message));
  outbox_->changed.notify_all();
}

// The last message is the one that matters, so it goes ahead of any that a slow server has left waiting.
void Webhook::finish() const {
  std::unique_lock lock(outbox_->mutex);
  std::deque<std::string>& bodies = outbox_->bodies;
  const auto is_done = [&] { return bodies.empty() && !outbox_->sending; };
  if (outbox_->changed.wait_for(lock, std::chrono::seconds(1), is_done)) return;
  if (bodies.size() > 1) bodies.erase(bodies.begin(), bodies.end() - 1);
  outbox_->changed.wait_for(lock, wait_at_the_end - std::chrono::seconds(1), is_done);
}

void Webhook::send_all(const std::string& url, const std::shared_ptr<Outbox>& outbox) {
  std::unique_lock lock(outbox->mutex);
  for (bool warned = false;; outbox->changed.notify_all()) {
    outbox->changed.wait(lock, [&] { return !outbox->bodies.empty(); });
    const HttpRequest request{.url = url, .body = std::move(outbox->bodies.front()), .most_seconds = seconds_for_one};
    outbox->bodies.pop_front();
    outbox->sending = true;
    lock.unlock();
    const HttpResponse response = http(request);
    if ((!response.failure.empty() || response.status / 100 != 2) && !std::exchange(warned, true)) {
      log::warn(concat("The webhook failed (",
                       response.failure.empty() ? concat("status ", response.status) : response.failure,
                       "), and the run goes on. Check GESSO_WEBHOOK."));
    }
    lock.lock();
    outbox->sending = false;
  }
}

}  // namespace gesso
