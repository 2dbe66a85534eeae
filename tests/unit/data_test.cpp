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

TEST_CASE("a bucket fits the model and the area, and without upscaling the image too") {
  Random random(0, Purpose::order, 0);
  for (int i = 0; i < 5000; ++i) {
    const Size image{between(random, 1, 5000), between(random, 1, 5000)};
    const int64_t resolution = between(random, 16, 2048);
    const bool upscale = i % 2 == 0;
    CAPTURE(image);
    CAPTURE(resolution);
    const auto bucket = choose_bucket(image, resolution, 16, upscale);
    if (!bucket) {
      CHECK((!upscale && std::min(image.width, image.height) < 64));
      continue;
    }
    CHECK((bucket->width % 16 == 0 && bucket->height % 16 == 0));
    CHECK(bucket->area() <= resolution * resolution);
    CHECK((upscale || (bucket->width <= image.width && bucket->height <= image.height)));
  }
}

TEST_CASE("every epoch holds each image as often as it repeats, however updates are cut") {
  Random random(1, Purpose::order, 0);
  for (int64_t seed = 0; seed < 200; ++seed) {
    CAPTURE(seed);
    std::vector<Order::Entry> images(between(random, 1, 30));
    for (auto& image : images) image = {{64 * between(random, 1, 4), 64}, between(random, 1, 3)};
    const int64_t global_batch = between(random, 1, 9);
    const int64_t batch_size = between(random, 1, global_batch);
    const Order order(images, global_batch, seed);

    std::vector<int64_t> seen(images.size());
    int64_t position = order.samples();
    for (int64_t step = order.steps_per_epoch() + 1; order.epoch(step) == 2; ++step) {
      const Draws update = order.draws_of(step);
      CHECK(update == Order(images, global_batch, seed).draws_of(step));
      CHECK((std::ssize(update) == global_batch || order.epoch(step + 1) == 3));
      for (const Draws& pass : order.micro_batches(update, batch_size)) {
        CHECK(std::ssize(pass) <= batch_size);
        for (const Draw& draw : pass) {
          CHECK(draw.position == position++);
          CHECK(images[draw.image].bucket == images[pass[0].image].bucket);
          ++seen[draw.image];
        }
      }
    }
    for (size_t i = 0; i < images.size(); ++i) CHECK(seen[i] == images[i].repeats);
  }
}

TEST_CASE("epochs and seeds shuffle differently") {
  const std::vector<Order::Entry> images(12, {{64, 64}, 1});
  std::set<std::vector<size_t>> orders;
  for (int64_t i = 0; i < 9; ++i) {
    std::vector<size_t> order;
    for (const Draw& draw : Order(images, 12, i / 3).draws_of(1 + i % 3)) order.push_back(draw.image);
    orders.insert(order);
  }
  CHECK(orders.size() == 9);
}
