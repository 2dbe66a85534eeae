#include "plan/pace_record.h"

#include <gesso/runtime/log_sinks.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>

#include "files/atomic_write.h"
#include "files/digest.h"
#include "files/text_file.h"
#include "util/json.h"

namespace gesso {
namespace {

constexpr int version = 1;  // rises when the calculation changes, since the runs are compared with it
constexpr size_t most_runs = 16;

constexpr std::array<std::pair<const char*, double Speeds::*>, 9> rates{{{"flops", &Speeds::flops},
                                                                         {"eight_bit_flops", &Speeds::eight_bit_flops},
                                                                         {"attention_flops", &Speeds::attention_flops},
                                                                         {"encoder_flops", &Speeds::encoder_flops},
                                                                         {"memory_bytes", &Speeds::memory_bytes},
                                                                         {"bus_bytes", &Speeds::bus_bytes},
                                                                         {"disk_bytes", &Speeds::disk_bytes},
                                                                         {"peer_bytes", &Speeds::peer_bytes},
                                                                         {"blocks", &Speeds::blocks}}};

double distance(double one, double other) { return std::abs(std::log(one / other)); }

double number_within(const Json& value, double least, double most) {
  const auto number = value.get<double>();
  if (number < least || number > most) fail(number, " is out of range");
  return number;
}

}  // namespace

double PaceRecord::correction(double calculated) const {
  const auto nearest =
      std::ranges::min_element(runs, {}, [&](const Run& run) { return distance(run.calculated, calculated); });
  return nearest == runs.end() ? 1 : nearest->measured / nearest->calculated;
}

// Not through `write_file`, which would hold the run up while the disk is full.
void PaceRecord::save_with(const Run& run) const {
  constexpr double alike = 0.05;
  std::vector<Run> kept = runs;
  std::erase_if(kept, [&](const Run& one) { return distance(one.calculated, run.calculated) < alike; });
  if (kept.size() >= most_runs) kept.erase(kept.begin());
  kept.push_back(run);
  Json record{{"version", version}};
  for (const auto& [name, rate] : rates) record["speeds"][name] = speeds.*rate;
  for (const Run& one : kept) record["runs"].push_back({{"calculated", one.calculated}, {"measured", one.measured}});
  try {
    fs::create_directories(file.parent_path());
    const Draft draft(file);
    std::ofstream out;
    out.exceptions(std::ios::failbit | std::ios::badbit);
    out.open(draft.path());
    out << to_text(record, 2) << '\n';
    out.close();
    fs::rename(draft.path(), file);
  } catch (const std::exception& error) {
    log::record(concat("The pace could not be kept in ", file.string(), ": ", error.what()));
  }
}

fs::path pace_file(const std::string& key) { return user_cache_folder() / "pace" / (digest(key) + ".json"); }

std::optional<PaceRecord> read_pace(const fs::path& file) {
  if (std::error_code unreadable; !fs::is_regular_file(file, unreadable)) return std::nullopt;
  try {
    const Json stored = parse_json(read_text(file), file.string());
    if (stored.at("version") != version || stored.at("runs").empty()) return std::nullopt;
    PaceRecord record{.file = file};
    for (const auto& [name, rate] : rates) record.speeds.*rate = number_within(stored.at("speeds").at(name), 1, 1e18);
    for (const Json& run : stored.at("runs"))
      record.runs.push_back(
          {number_within(run.at("calculated"), 1e-6, 1e7), number_within(run.at("measured"), 1e-6, 1e7)});
    return record;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

}  // namespace gesso
