#include "parallel/sharding.h"

#include <gesso/error.h>
#include <gesso/family.h>
#include <gesso/optimizer.h>

#include <numeric>
#include <set>

#include "util/text.h"

namespace gesso {
namespace {

void check_classes(const char* key, const std::vector<std::string>& given, const Network& denoiser) {
  std::set<std::string> found;
  for (const auto& block : denoiser.blocks) found.insert(block->class_name);
  for (const std::string& name : given) {
    if (!found.contains(name))
      fail(key, " has \"", name,
           "\", which matches no block of this model. Its classes are: ", join({found.begin(), found.end()}), ".");
  }
}

}  // namespace

Sharding sharding_for(const Config& config, const Network& denoiser) {
  const Config::Distributed& given = config.distributed;
  const Family& family = *config.family.component;
  Sharding sharding{.wrap = given.wrap.value_or(family.wrap_classes()), .reshard = given.reshard};
  for (const Exclusion& exclusion : family.exclusions()) sharding.exclude.push_back(exclusion.class_name);
  if (given.wrap) check_classes("distributed.wrap", *given.wrap, denoiser);
  if (given.exclude) check_classes("distributed.exclude", sharding.exclude = *given.exclude, denoiser);

  // What the config says of a class overrides what the family does.
  for (const std::string& name : given.wrap.value_or(std::vector<std::string>())) {
    if (std::erase(sharding.exclude, name) > 0 && given.exclude)
      fail("distributed.wrap and distributed.exclude both have \"", name, "\". Keep one.");
  }
  for (const std::string& name : sharding.exclude) std::erase(sharding.wrap, name);
  return sharding;
}

std::vector<Unit> sharded_units(const Network& network, const Sharding& sharding) {
  std::set<const WeightState*> taken;
  const auto take = [&](const std::vector<std::shared_ptr<WeightState>>& weights) {
    Unit unit;
    for (const auto& weight : weights) {
      if (taken.insert(weight.get()).second && !weight->is_buffer && !weight->shape.empty())
        unit.push_back(weight.get());
    }
    return unit;
  };
  for (const auto& block : network.blocks) {
    if (std::ranges::count(sharding.exclude, block->class_name) > 0) take(block->weights);
  }
  std::vector<Unit> units(1);
  for (const auto& block : network.blocks) {
    if (std::ranges::count(sharding.wrap, block->class_name) == 0) continue;
    if (Unit unit = take(block->weights); !unit.empty()) units.push_back(std::move(unit));
  }
  units[0] = take(network.weights);
  return units;
}

Rows rows_of(const Shape& shape, int64_t rank, int64_t ranks) {
  const int64_t step =
      shard_alignment / std::gcd(shard_alignment, c10::multiply_integers(shape.begin() + 1, shape.end()));
  const int64_t most = (shape[0] + ranks * step - 1) / (ranks * step) * step;
  return {.first = rank * most,
          .count = std::clamp<int64_t>(shape[0] - rank * most, 0, most),
          .most = most,
          .whole = shape[0]};
}

}  // namespace gesso
