#include <doctest/doctest.h>

#include <set>

#include "data/buckets.h"
#include "data/order.h"
#include "util/random.h"

using namespace gesso;

namespace {

int64_t between(Random& random, int64_t low, int64_t high) {
  return low + static_cast<int64_t>(random.next() % (high - low + 1));
}

}  // namespace

TEST_CASE("common shapes get the buckets that SDXL was trained on") {
  CHECK(choose_bucket({3000, 3000}, 1024, 16, true) == Size{1024, 1024});
  CHECK(choose_bucket({4032, 3024}, 1024, 16, true) == Size{1152, 896});
  CHECK(choose_bucket({4000, 6000}, 1024, 16, true) == Size{832, 1216});
  CHECK(choose_bucket({1920, 1080}, 1024, 16, true) == Size{1344, 768});
  CHECK(choose_bucket({9000, 10}, 1024, 16, true) == Size{2048, 512});
}

TEST_CASE("a bucket fits the model and the area, and without upscaling the picture too") {
  Random random(0, Purpose::order, 0);
  for (int i = 0; i < 5000; ++i) {
    const Size picture{between(random, 1, 5000), between(random, 1, 5000)};
    const int64_t resolution = between(random, 16, 2048);
    const bool upscale = i % 2 == 0;
    CAPTURE(picture);
    CAPTURE(resolution);
    const auto bucket = choose_bucket(picture, resolution, 16, upscale);
    if (!bucket) {
      CHECK((!upscale && std::min(picture.width, picture.height) < 64));
      continue;
    }
    CHECK((bucket->width % 16 == 0 && bucket->height % 16 == 0));
    CHECK(bucket->area() <= resolution * resolution);
    CHECK((upscale || (bucket->width <= picture.width && bucket->height <= picture.height)));
  }
}

TEST_CASE("every epoch holds each picture as often as it repeats, however updates are cut") {
  Random random(1, Purpose::order, 0);
  for (int64_t seed = 0; seed < 200; ++seed) {
    CAPTURE(seed);
    std::vector<Order::Entry> pictures(between(random, 1, 30));
    for (auto& picture : pictures) picture = {{64 * between(random, 1, 4), 64}, between(random, 1, 3)};
    const int64_t global_batch = between(random, 1, 9);
    const int64_t batch_size = between(random, 1, global_batch);
    const Order order(pictures, global_batch, seed);

    std::vector<int64_t> seen(pictures.size());
    int64_t position = order.samples();
    for (int64_t step = order.updates_per_epoch() + 1; order.epoch(step) == 2; ++step) {
      const Draws update = order.update(step);
      CHECK(update == Order(pictures, global_batch, seed).update(step));
      CHECK((std::ssize(update) == global_batch || order.epoch(step + 1) == 3));
      for (const Draws& pass : order.passes(update, batch_size)) {
        CHECK(std::ssize(pass) <= batch_size);
        for (const Draw& draw : pass) {
          CHECK(draw.position == position++);
          CHECK(pictures[draw.picture].bucket == pictures[pass[0].picture].bucket);
          ++seen[draw.picture];
        }
      }
    }
    for (size_t i = 0; i < pictures.size(); ++i) CHECK(seen[i] == pictures[i].repeats);
  }
}

TEST_CASE("epochs and seeds shuffle differently") {
  const std::vector<Order::Entry> pictures(12, {{64, 64}, 1});
  std::set<std::vector<size_t>> orders;
  for (int64_t i = 0; i < 9; ++i) {
    std::vector<size_t> order;
    for (const Draw& draw : Order(pictures, 12, i / 3).update(1 + i % 3)) order.push_back(draw.picture);
    orders.insert(order);
  }
  CHECK(orders.size() == 9);
}
