#include "web/run_files.h"

#include "checkpoint/run_folder.h"
#include "data/png_metadata.h"
#include "files/child.h"
#include "util/text.h"
#include "web/server.h"

namespace gesso::web {
namespace {

std::set<fs::path> pngs_in(const Roots& roots, const fs::path& run, const char* subfolder) {
  if (!roots.hold(run / subfolder)) return {};
  std::set<fs::path> files = files_under(run, subfolder);
  std::erase_if(files, [](const fs::path& file) { return file.extension() != ".png"; });
  return files;
}

int64_t stamp_of(const fs::path& file) {
  std::error_code gone;
  return fs::last_write_time(file, gone).time_since_epoch().count();
}

/// The stamp keeps a browser from showing an older image of that name.
Json png_entry(const fs::path& run, const fs::path& file) {
  return {{"file", file.string()}, {"stamp", concat(stamp_of(run / file))}, {"metadata", png_metadata(run / file)}};
}

Json with_sizes(const fs::path& run, const char* subfolder) {
  Json list = Json::array();
  for (const fs::path& file : files_under(run, subfolder)) {
    std::error_code gone;
    if (const auto bytes = fs::file_size(run / file, gone); !gone)
      list.push_back({{"file", file.string()}, {"bytes", bytes}});
  }
  return list;
}

}  // namespace

fs::path result_file(const Roots& roots, const fs::path& run, const std::string& name) {
  fs::path file = roots.confined(run / name);
  if (!fs::is_regular_file(file)) throw Refusal(404, file.string() + " is not a file.");
  const auto holds = [&](const char* subfolder) { return is_within(file, run / subfolder); };
  if (std::ranges::none_of(std::array{"exports", "samples", "grids", "resized"}, holds))
    throw Refusal(403, "Only a run's exports, samples and grids can be used.");
  return file;
}

fs::path adapter_file(const Roots& roots, const fs::path& run, const std::string& name) {
  fs::path file = result_file(roots, run, name);
  if (file.extension() != ".safetensors") fail(name, " is not an adapter. Name a .safetensors file.");
  return file;
}

// Samples are called NAME-STEP-PROMPT.png.
Json list_samples(const Roots& roots, const fs::path& run) {
  Json list = Json::array();
  for (const fs::path& file : pngs_in(roots, run, "samples")) {
    const std::vector<std::string> parts = split(file.stem().string(), "-");
    if (parts.size() < 3) continue;
    list.emplace_back(png_entry(run, file))
        .update({{"step", std::strtoll(parts[parts.size() - 2].c_str(), nullptr, 10)},
                 {"prompt", std::strtoll(parts.back().c_str(), nullptr, 10)}});
  }
  return list;
}

Json list_grids(const Roots& roots, const fs::path& run) {
  std::multimap<int64_t, fs::path, std::greater<>> by_age;
  for (const fs::path& file : pngs_in(roots, run, "grids")) by_age.emplace(stamp_of(run / file), file);
  Json list = Json::array();
  for (const auto& [stamp, file] : by_age) list.push_back(png_entry(run, file));
  return list;
}

Json list_exports(const fs::path& run, const Series& validation) {
  std::map<fs::path, int64_t> steps;
  for (const LedgerItem& item : parse_ledger(tail_of(run / "ledger.jsonl", 64 << 20))) steps[item.name] = item.step;
  const std::map<double, double> losses(validation.begin(), validation.end());
  Json list = with_sizes(run, "exports");
  for (Json& entry : list) {
    // That of a whole model is a folder.
    const std::string name = *std::next(fs::path(entry["file"].get<std::string>()).begin());
    const auto step = steps.find("exports/" + name);
    if (step == steps.end()) continue;
    entry["step"] = step->second;
    // The loss is that of the plain weights, and says nothing of their average.
    const auto loss = losses.find(static_cast<double>(step->second));
    if (loss != losses.end() && name.find(padded(step->second) + "-ema") == std::string::npos)
      entry["validation_loss"] = loss->second;
  }
  return list;
}

Json list_resized(const fs::path& run) { return with_sizes(run, "resized"); }

Json list_checkpoints(const fs::path& run) {
  std::set<int64_t> steps;
  std::error_code absent;
  for (const fs::path& entry : fs::directory_iterator(run / "checkpoints", absent)) {
    if (const auto step = checkpoint_step(entry)) steps.insert(*step);
  }
  return steps;
}

}  // namespace gesso::web
