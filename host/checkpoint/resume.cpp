#include "checkpoint/resume.h"

#include <gesso/log.h>
#include <gesso/objective.h>
#include <gesso/optimizer.h>
#include <gesso/scheduler.h>
#include <gesso/strategy.h>

#include <regex>
#include <set>

#include "checkpoint/job.h"
#include "config/check.h"
#include "config/dotted.h"
#include "config/schema.h"
#include "files/digest.h"
#include "util/text.h"

namespace gesso {
namespace {

std::map<std::string, std::string> all_settings(const RunState& state) {
  std::map<std::string, std::string> flat;
  const Json settings = dotted(state.settings);
  for (const auto& [key, value] : settings.items()) flat[key] = to_text(value);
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

/// By dotted keys, for the settings that a run of an earlier release may not have.
std::map<std::string, std::string> defaults_of(const Config& config) {
  std::map<std::string, std::string> flat;
  const auto add = [&](const std::string& table, const std::vector<Option>& options) {
    for (const Option& option : options) flat[concat(table, ".", option.name)] = to_text(to_json(option.fallback));
  };
  for (const TableSchema& table : host_schema()) add(table.name, table.options);
  for (const Dataset& dataset : config.data) add(dataset.key, host_options("data"));
  add("model", config.family.component->options());
  if (const AdapterKind* kind = config.adapter.kind.component) add("adapter", kind->options());
  add("objective", config.objective.kind.component->options());
  add("optimizer", config.optimizer.component->options());
  add("scheduler", config.scheduler.component->options());
  add("compile", config.strategies[0].component->options());
  return flat;
}

/// A setting that came after the checkpoint's release had its default then.
std::map<std::string, std::string> saved_settings(const RunState& saved, const RunState& now, const Config& config) {
  std::map<std::string, std::string> before = all_settings(saved);
  const std::map<std::string, std::string> after = all_settings(now);
  for (const auto& [key, value] : defaults_of(config)) {
    if (after.contains(key) && value != "null") before.emplace(key, value);
  }
  return before;
}

std::vector<std::string> changed_settings(const RunState& saved, const RunState& now, const Config& config) {
  return differences(saved_settings(saved, now, config), all_settings(now));
}

/// Of a state's settings, those that decide the names, shapes and meaning of the saved tensors.
std::map<std::string, std::string> fixed_settings(const RunState& state, std::map<std::string, std::string> flat) {
  // The first file may have moved, and its shapes are checked with the tensors.
  static const std::regex fixed(
      R"(adapter\.(?!(init_from|helper|dropout|rank_dropout|module_dropout|max_norm|lr_ratio)$).*|)"
      R"((objective|optimizer)\.name|embeddings\.\d+\.(token|vectors))");
  std::erase_if(flat, [](const auto& entry) { return !std::regex_match(entry.first, fixed); });
  const Json& adapter = state.settings.at("adapter");
  if (adapter.value("alpha", Json()) == "auto") flat["adapter.alpha"] = to_text(adapter.at("rank").get<double>());
  flat["model.family"] = state.family;
  flat["train.ema.decay"] = state.settings.at("train").at("ema").at("decay") > 0 ? "on" : "off";
  return flat;
}

/// Those that change what is learned. Files may move, and their contents are compared instead.
std::vector<std::string> changes_in_learning(const RunState& saved, const RunState& now, const Config& config) {
  static const std::regex learning(
      R"(^((adapter|embeddings|data|objective|optimizer|scheduler)\.|train\.(batch_size|accumulation|global_batch|seed|max_grad_|ema\.decay)|model\.(max_tokens|prediction|zero_terminal_snr)))");
  static const std::regex file(R"(^\S*\.(path|masks|inputs|inpaint_masks|rejected|table|init_from|helper) )");
  std::vector<std::string> lines = changed_settings(saved, now, config);
  std::erase_if(lines, [](const std::string& line) {
    return !std::regex_search(line, learning) || std::regex_search(line, file);
  });
  if (saved.data != now.data) lines.insert(lines.begin(), "the images or captions have changed");
  return lines;
}

/// A length in epochs grows with the data. That must not take a falling rate back up without anyone asking for it.
void check_schedule(const RunState& saved, const RunState& now, const Plan& plan) {
  if (saved.steps != now.steps)
    log::info(concat("The run had ", counted(saved.steps, "step"), ", and now has ", now.steps, "."));
  if (saved.step >= now.steps) return;
  const double rate = plan.schedule.rate(saved.step + 1);
  if (rate == saved.next_rate) return;
  const auto kept = [&](const char* key) {
    const Json::json_pointer place(key);
    return saved.settings.value(place, Json()) == now.settings.value(place, Json());
  };
  const std::string change = concat("from ", with_digits(saved.next_rate, 4), " to ", with_digits(rate, 4));
  if (rate > saved.next_rate && now.steps > saved.steps &&
      std::ranges::all_of(std::array{"/train/steps", "/train/epochs", "/optimizer/lr", "/scheduler"}, kept)) {
    fail("The data has grown since step ", saved.step, ", so train.epochs gives ", now.steps, " steps in place of ",
         saved.steps, ", and the rate would climb back ", change, ". Pass --set train.steps=", saved.steps,
         " to keep the schedule, or --set train.steps=", now.steps, " to accept that.");
  }
  log::warn("The next step's rate changes " + change + ".");
}

}  // namespace

RunState initial_state(const Plan& plan) {
  Digest data;
  for (const Image& image : plan.data.manifest.images) {
    data.add(concat(image.digest, image.mask_digest, image.caption, '\n', image.bucket, ' ', image.repeats));
    for (const Partner& input : image.inputs) data.add(input.digest);
    for (const auto& partner : {image.inpaint_mask, image.rejected}) data.add(partner ? partner->digest : "");
  }
  RunState state{.steps = plan.schedule.steps,
                 .global_batch = plan.data.global_batch,
                 .family = plan.config.family.name,
                 .quantize = plan.execution.memory.quantize,
                 .data = data.hex(),
                 .job = job_of(plan),
                 .settings = plan.config.settings,
                 .precision = name_of(plan.execution.type)};
  state.settings["output"]["dir"] = ".";  // as the run folder's own config has it, so that the folder can move
  return state;
}

void check_ranks_agree(const Plan& plan, World& world) {
  if (world.alone()) return;
  RunState own = initial_state(plan);
  own.settings.erase("cache");
  RunState first{.data = world.from_leader(own.data),
                 .settings = Json::parse(world.from_leader(to_text(own.settings)))};
  world.together([&] {
    if (const auto lines = differences(all_settings(first), all_settings(own)); !lines.empty())
      fail("Its config differs from that of rank 0, where ", join(lines, "; "), ". Give every rank the same.");
    if (first.data != own.data) fail("Its images or captions differ from those of rank 0. Give every rank the same.");
  });
}

void require_same_job(const Checkpoint& checkpoint, const Plan& plan, const OpenedModel& opened) {
  const RunState& saved = checkpoint.state();
  const RunState now = initial_state(plan);
  const Config::Output& output = plan.config.output;
  const std::vector<std::string> changes = changes_in_learning(saved, now, plan.config);
  std::vector<std::string> signs = signs_of_another_job(saved, now.data, plan, opened);
  // The name follows the folder's unless it is set. A new one alone only renames the exports.
  const std::string name = saved.settings.at("output").value("name", "");
  if (signs.empty() && !changes.empty() && name != output.name && output.name != output.dir.filename())
    signs = {concat("it is called ", name, " and not ", output.name), join_some(changes, 3, "; ")};
  if (!signs.empty()) {
    fail("output.dir (", output.dir.string(), ") belongs to another job: ", join(signs, "; "),
         ". Choose another output.dir, or pass --new. To go on from that job's weights, pass --from ",
         checkpoint.folder().string(), " to gesso train.");
  }
}

std::optional<std::string> changes_too_late(const Checkpoint& checkpoint, const Plan& plan) {
  const RunState& saved = checkpoint.state();
  if (saved.step < plan.schedule.steps) return std::nullopt;
  const std::vector<std::string> changes = changes_in_learning(saved, initial_state(plan), plan.config);
  if (changes.empty()) return std::nullopt;
  return concat("output.dir (", plan.config.output.dir.string(), ") has finished ", counted(saved.step, "step"),
                ", and since then ", join_some(changes, 3, "; "),
                ". No step is left to learn that. Raise the length to go on, or start again ",
                "with --new or another output.dir.");
}

void check_resume(const Checkpoint& checkpoint, const Plan& plan) {
  const RunState& saved = checkpoint.state();
  const RunState now = initial_state(plan);
  const std::vector<std::string> fixed = differences(fixed_settings(saved, saved_settings(saved, now, plan.config)),
                                                     fixed_settings(now, all_settings(now)));
  if (!fixed.empty()) {
    fail("Cannot continue from ", checkpoint.folder().string(), ": ", join(fixed, "; "),
         ". Change that back, or start again with --new.");
  }
  for (const std::string& line : changed_settings(saved, now, plan.config))
    log::info("Changed since the checkpoint: " + line);
  if (saved.data != now.data)
    log::warn("The images or captions have changed since the checkpoint. The run goes on with them as they are now.");
  check_schedule(saved, now, plan);
  if (saved.global_batch != plan.config.train.global_batch) {
    log::warn(concat("The run keeps its ", counted(saved.global_batch, "image"),
                     " a step, although the config now gives ", plan.config.train.global_batch,
                     ". Pass --new to start again with that."));
  }
}

}  // namespace gesso
