#include "report/memory_report.h"

#include <iomanip>

#include "plan/disk.h"
#include "util/text.h"

namespace gesso {
namespace {

Json split_json(const Split& split) {
  return {{"weights", split.weights},     {"adapters", split.adapters},       {"gradients", split.gradients},
          {"optimizer", split.optimizer}, {"activations", split.activations}, {"total", split.total()}};
}

Json or_null(const std::optional<int64_t>& value) { return value ? Json(*value) : Json(); }

}  // namespace

Json memory_json(const Plan& plan, const Pipeline& pipeline) {
  const Forecast& forecast = plan.forecast;
  const Levers& levers = plan.levers;
  Json phases;
  for (const auto& [name, phase] : {std::pair("encoding", &forecast.encoding),
                                    {"update", &forecast.update},
                                    {"sampling", &forecast.sampling},
                                    {"saving", &forecast.saving}}) {
    phases[name] = {{"device", split_json(phase->device)}, {"host", split_json(phase->host)}};
  }
  const DiskUse disk = disk_use(plan, pipeline);
  return {{"peak_bytes", forecast.update.device.total()},
          {"budget_bytes", or_null(plan.budgets.device)},
          {"host_budget_bytes", or_null(plan.budgets.host)},
          {"fits", plan.refusal.empty()},
          {"plain_peak_bytes", plan.plain_peak},
          {"phases", phases},
          {"levers",
           {{"quantize", levers.quantize},
            {"pass_size", levers.pass_size},
            {"recompute", levers.recomputed},
            {"offload_inputs", levers.inputs_on_host},
            {"stream", levers.streamed},
            {"pin", levers.streamed > 0 && !levers.mapped},
            {"offload_optimizer", levers.optimizer_on_host},
            {"stream_encoders", plan.stream_encoders},
            {"save_in_background", plan.save_in_background},
            {"encode_tile", plan.encode_tile},
            {"sample_tile", plan.decode_tile}}},
          {"disk",
           {{"checkpoints", disk.checkpoints},
            {"exports", disk.exports},
            {"samples", disk.samples},
            {"cache", disk.cache}}},
          {"disk_bytes", disk.checkpoints + disk.exports + disk.samples + disk.cache}};
}

std::string levers_text(const Json& plan) {
  const Json& levers = plan["levers"];
  std::vector<std::string> used;
  const auto add = [&](bool condition, const auto&... words) {
    if (condition) used.push_back(concat(words...));
  };
  add(plan["shard_ranks"] > 1, "weights sharded over ", plan["shard_ranks"], " ranks");
  add(levers["quantize"] != "none", "frozen weights in ", levers["quantize"].get<std::string>());
  add(levers["pass_size"] < plan["full_pass"], "passes of ", levers["pass_size"]);
  add(levers["recompute"] > 0, counted(levers["recompute"], "block"), " recomputed");
  add(levers["offload_inputs"], "their inputs on the host");
  add(levers["stream"] > 0, counted(levers["stream"], "block"), " streamed from ",
      levers["pin"] == true || plan["adapter"]["name"] == "none" ? "the host" : "disk");
  add(levers["offload_optimizer"], "gradients and optimizer on the host");
  add(levers["stream_encoders"], "text encoders streamed");
  add(levers["encode_tile"] > 0, "pictures encoded in tiles");
  add(levers["sample_tile"] > 0, "samples decoded in tiles");
  return used.empty() ? "everything on the device" : join(used);
}

std::string memory_text(const Json& plan) {
  std::ostringstream out;
  const auto budget = [](const Json& bytes) { return bytes.is_null() ? "not known" : format_bytes(bytes); };
  out << levers_text(plan) << '\n';
  if (plan["plain_peak_bytes"] > plan["peak_bytes"])
    out << "without that, an update would take " << format_bytes(plan["plain_peak_bytes"]) << '\n';
  out << "the budget is " << budget(plan["budget_bytes"]) << ", and the host's " << budget(plan["host_budget_bytes"])
      << '\n'
      << std::setw(16) << "";
  for (const auto& [part, bytes] : plan["phases"]["update"]["device"].items()) out << std::setw(12) << part;
  for (const auto& [name, phase] : plan["phases"].items()) {
    for (const auto& [place, split] : phase.items()) {
      // The host always holds a batch or two, which is not worth a row.
      if (split["total"] == 0 || (place == "host" && split["total"] < phase["device"]["total"].get<int64_t>() / 20))
        continue;
      out << '\n'
          << std::left << std::setw(9) << (place == "device" ? name : "") << std::setw(7) << place << std::right;
      for (const Json& bytes : split) out << std::setw(12) << (bytes > 0 ? format_bytes(bytes) : "-");
    }
  }
  return out.str();
}

std::string disk_text(const Json& plan) {
  std::vector<std::string> parts;
  for (const auto& [name, bytes] : plan["disk"].items()) {
    if (bytes > 0) parts.push_back(concat(name, " ", format_bytes(bytes)));
  }
  return concat("up to ", format_bytes(plan["disk_bytes"]), ": ", join(parts));
}

}  // namespace gesso
