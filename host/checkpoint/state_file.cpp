#include "checkpoint/state_file.h"

#include "files/digest.h"

namespace gesso {
namespace {

constexpr int64_t format_version = 1;
constexpr int64_t largest_count = int64_t{1} << 50;

bool is_count(const Json& value, int64_t least) {
  return value.is_number_unsigned() && value.get<uint64_t>() <= largest_count && value.get<int64_t>() >= least;
}

bool has_possible_numbers(const Json& state) {
  const auto all_from = [](const Json& object, int64_t least, std::initializer_list<const char*> keys) {
    return std::ranges::all_of(keys, [&](const char* key) { return is_count(object.at(key), least); });
  };
  return all_from(state, 1, {"step", "updates", "ranks", "global_batch"}) &&
         all_from(state.at("counters"), 0, {"applied", "skipped", "skipped_in_a_row", "updates_at_scale"});
}

}  // namespace

std::string state_text(const StateFile& file) {
  const RunState& state = file.state;
  const Json job{{"pictures", state.job.images}, {"sample", state.job.sample}, {"start", state.job.start}};
  const Json fields{{"step", state.step},
                    {"updates", state.steps},
                    {"ranks", file.ranks},
                    {"global_batch", state.global_batch},
                    {"next_rate", state.next_rate},
                    {"family", state.family},
                    {"quantize", state.quantize},
                    {"variants", state.variants},
                    {"model", state.model},
                    {"data", state.data},
                    {"job", job},
                    {"settings", state.settings},
                    {"counters", nlohmann::json(state.counters)},
                    {"precision", state.precision},
                    {"metadata", state.metadata}};
  Json sums = file.checksums;
  sums["state"] = digest(to_text(fields));
  return to_text({{"version", format_version}, {"state", fields}, {"checksums", sums}}, 2) + "\n";
}

StateFile parse_state(std::string_view text, const std::string& checkpoint) {
  const std::string damaged = "The checkpoint " + checkpoint + " is damaged: ";
  try {
    const Json file = parse_json(text, damaged + "state.json");
    if (!is_count(file.at("version"), 1)) fail(damaged, "state.json has no version.");
    if (file["version"] > format_version) {
      throw TooNew(concat("The checkpoint ", checkpoint, " has format version ", file["version"],
                          ", but this Gesso reads up to version ", format_version, ". Upgrade Gesso."));
    }
    const Json& state = file.at("state");
    const Json& sums = file.at("checksums");
    if (sums.at("state") != digest(to_text(state))) fail(damaged, "the checksum of state.json does not match.");
    if (!has_possible_numbers(state) || state["ranks"] > sums.size())
      fail(damaged, "state.json has impossible numbers.");
    const Json job = state.value("job", Json::object());
    return {.state = {.step = state["step"],
                      .steps = state["updates"],
                      .global_batch = state["global_batch"],
                      .next_rate = state.at("next_rate"),
                      .family = state.at("family"),
                      .quantize = state.at("quantize"),
                      .variants = state.value("variants", Json::object()),
                      .model = state.at("model"),
                      .data = state.at("data"),
                      .job = {.images = job.value("pictures", int64_t{0}),
                              .sample = job.value("sample", Json::array()),
                              .start = job.value("start", "")},
                      .settings = state.at("settings"),
                      .counters = nlohmann::json(state["counters"]),
                      .precision = state.value("precision", ""),
                      .metadata = state.value("metadata", Json::object())},
            .ranks = state["ranks"],
            .checksums = sums};
  } catch (const Json::exception&) {
    fail(damaged, "state.json does not parse.");
  }
}

}  // namespace gesso
