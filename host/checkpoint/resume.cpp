#include "checkpoint/resume.h"

#include <gesso/log.h>

#include <set>

#include "files/digest.h"
#include "util/text.h"

namespace gesso {
namespace {

/// By dotted keys. Lists of plain values stay whole.
void flatten(const Json& value, const std::string& key, std::map<std::string, std::string>& flat) {
  if (!value.is_object() && !(value.is_array() && std::ranges::all_of(value, &Json::is_object))) {
    flat[key] = to_text(value);
    return;
  }
  for (const auto& [name, inner] : value.items()) flatten(inner, key.empty() ? name : concat(key, ".", name), flat);
}

/// What decides the names, shapes and meaning of the saved tensors.
std::map<std::string, std::string> fixed_settings(const RunState& state) {
  std::map<std::string, std::string> flat{{"model.family", state.family}};
  Json adapter = state.settings.at("adapter");
  if (adapter.value("alpha", Json()) == "auto") adapter["alpha"] = adapter["rank"].get<double>();
  adapter.erase("init_from");  // it may have moved, and its shapes are checked with the tensors
  adapter.erase("dropout");
  flatten(adapter, "adapter", flat);
  flat["train.ema.decay"] = state.settings.at("train").at("ema").at("decay") > 0 ? "on" : "off";
  flatten(state.settings.at("optimizer").at("name"), "optimizer.name", flat);
  return flat;
}

std::map<std::string, std::string> all_settings(const RunState& state) {
  std::map<std::string, std::string> flat;
  flatten(state.settings, "", flat);
  return flat;
}

std::vector<std::string> differences(const std::map<std::string, std::string>& before,
                                     const std::map<std::string, std::string>& now) {
  std::set<std::string> keys;
  for (const auto* side : {&before, &now}) {
    for (const auto& [key, value] : *side) keys.insert(key);
  }
  std::vector<std::string> lines;
  for (const std::string& key : keys) {
    const auto value = [&](const auto& side) { return side.contains(key) ? side.at(key) : "not set"; };
    if (value(before) != value(now)) lines.push_back(concat(key, " was ", value(before), " and is now ", value(now)));
  }
  return lines;
}

/// A length in epochs grows with the data. That must not take a falling rate back up without anyone asking for it.
void check_schedule(const RunState& saved, const RunState& now, const Plan& plan) {
  if (saved.updates != now.updates)
    log::info(concat("The run had ", counted(saved.updates, "update"), ", and now has ", now.updates, "."));
  if (saved.step >= now.updates) return;
  const double rate = plan.rate(saved.step + 1);
  if (rate == saved.next_rate) return;
  const auto kept = [&](const char* key) {
    const Json::json_pointer place(key);
    return saved.settings.value(place, Json()) == now.settings.value(place, Json());
  };
  const std::string change = concat("from ", with_digits(saved.next_rate, 4), " to ", with_digits(rate, 4));
  if (rate > saved.next_rate && now.updates > saved.updates &&
      std::ranges::all_of(std::array{"/train/steps", "/train/epochs", "/optimizer/lr", "/scheduler"}, kept)) {
    fail("The data has grown since step ", saved.step, ", so train.epochs gives ", now.updates, " updates in place of ",
         saved.updates, ", and the rate would climb back ", change, ". Pass --set train.steps=", saved.updates,
         " to keep the schedule, or --set train.steps=", now.updates, " to accept that.");
  }
  log::warn("The next update's rate changes " + change + ".");
}

}  // namespace

RunState initial_state(const Plan& plan) {
  Digest data;
  for (const Picture& picture : plan.manifest.pictures) {
    data.add(concat(picture.digest, picture.mask_digest, picture.caption, '\n', picture.bucket, ' ', picture.repeats));
  }
  RunState state{.updates = plan.updates,
                 .global_batch = plan.global_batch,
                 .family = plan.config.family.name,
                 .quantize = plan.levers.quantize,
                 .data = data.hex(),
                 .settings = plan.config.settings};
  state.settings["output"]["dir"] = ".";  // as the run folder's own config has it, so that the folder can move
  return state;
}

void check_ranks_agree(const Plan& plan) {
  if (plan.world->alone()) return;
  RunState own = initial_state(plan);
  own.settings.erase("cache");
  RunState first{.data = plan.world->from_leader(own.data),
                 .settings = Json::parse(plan.world->from_leader(to_text(own.settings)))};
  plan.world->together([&] {
    if (const auto lines = differences(all_settings(first), all_settings(own)); !lines.empty())
      fail("Its config differs from that of rank 0, where ", join(lines, "; "), ". Give every rank the same.");
    if (first.data != own.data) fail("Its pictures or captions differ from those of rank 0. Give every rank the same.");
  });
}

void check_resume(const Checkpoint& checkpoint, const Plan& plan) {
  const RunState& saved = checkpoint.state();
  const RunState now = initial_state(plan);
  if (const auto fixed = differences(fixed_settings(saved), fixed_settings(now)); !fixed.empty()) {
    fail("Cannot continue from ", checkpoint.folder().string(), ": ", join(fixed, "; "),
         ". Change that back, or start again with --new.");
  }
  for (const std::string& line : differences(all_settings(saved), all_settings(now)))
    log::info("Changed since the checkpoint: " + line);
  if (saved.data != now.data)
    log::warn("The pictures or captions have changed since the checkpoint. The run goes on with them as they are now.");
  check_schedule(saved, now, plan);
  if (saved.global_batch != plan.config.train.global_batch) {
    log::warn(concat("The run keeps its ", counted(saved.global_batch, "picture"),
                     " an update, although the config now gives ", plan.config.train.global_batch,
                     ". Pass --new to start again with that."));
  }
}

}  // namespace gesso
