#include "checkpoint/export.h"

#include <gesso/runtime/on_host.h>
#include <unistd.h>

#include <climits>

#include "files/mapped_file.h"
#include "step/sampling.h"
#include "trainables/exports.h"

namespace gesso {
namespace {

/// What follows the run's name.
std::string name_ending(int64_t step, Weights which, const ExportForm& form) {
  return concat("-", padded(step), which == Weights::ema ? "-ema" : "", form.ending);
}

fs::path export_name(const Config& config, int64_t step, Weights which, const ExportForm& form) {
  return concat("exports/", config.output.name, name_ending(step, which, form));
}

}  // namespace

std::vector<fs::path> export_names(const Config& config, int64_t step) {
  std::vector<fs::path> names;
  for (const Weights which : exported_weights(config)) {
    for (const ExportForm& form : export_forms(config)) names.push_back(export_name(config, step, which, form));
  }
  return names;
}

void require_possible_names(const Config& config, int64_t last_step) {
  constexpr int64_t room_for_inner_paths = 128;  // superseded/N/, and the files of a diffusers folder
  fs::path folder = config.output.dir;
  for (std::error_code absent; !fs::exists(folder, absent);) folder = folder.parent_path();
  const int64_t stated = pathconf(folder.c_str(), _PC_NAME_MAX);
  const int64_t limit = std::min(stated > 0 ? stated : NAME_MAX,
                                 PATH_MAX - room_for_inner_paths - std::ssize(config.output.dir.native()));
  std::vector<fs::path> names = export_names(config, last_step);
  if (!config.sample.prompts.empty()) names.push_back(sample_name(config, last_step, config.sample.prompts.size() - 1));
  int64_t longest = 0;
  for (const fs::path& name : names) longest = std::max(longest, std::ssize(name.filename().string()));
  const int64_t own = std::ssize(config.output.name);
  if (longest - own >= limit) fail("The path of output.dir is too long for the run's files. Choose a shorter one.");
  if (longest > limit) {
    fail("output.name has ", own, " bytes, but the exports' names are ", longest - own,
         " longer, and the limit in output.dir is ", limit, ". Shorten it to ", limit - (longest - own), " bytes.");
  }
  for (const fs::path& part : config.output.dir) {
    if (std::ssize(part.native()) > NAME_MAX)
      fail("output.dir has a folder name of ", part.native().size(), " bytes, and the limit is ", NAME_MAX,
           ". Shorten it.");
  }
}

bool has_exports(const Config& config, int64_t step) {
  return std::ranges::all_of(export_names(config, step),
                             [&](const fs::path& name) { return fs::exists(config.output.dir / name); });
}

fs::path sample_name(const Config& config, int64_t step, size_t prompt) {
  return concat("samples/", config.output.name, "-", padded(step), "-", prompt + 1, ".png");
}

bool has_samples(const Config& config, int64_t step) {
  for (size_t prompt = 0; prompt < config.sample.prompts.size(); ++prompt) {
    if (!fs::exists(config.output.dir / sample_name(config, step, prompt))) return false;
  }
  return true;
}

Json weights_metadata(const Config& config, int64_t step) {
  Json metadata{{"step", step}};
  const std::vector<ExportForm> forms = export_forms(config);
  const auto name_of_form = [&](size_t form) {
    return public_name(export_name(config, step, Weights::plain, forms[form]));
  };
  const std::string name = step > 0 ? name_of_form(0) : public_name(config.adapter.init_from);
  if (name.empty()) return metadata;
  if (config.trains(Trainable::Kind::adapter)) metadata["adapters"].push_back({{"name", name}, {"strength", 1}});
  if (!config.is_frozen(Role::side_network)) metadata["controlnets"].push_back({{"name", name}, {"strength", 1}});
  if (!config.is_frozen(Role::denoiser)) metadata["model"] = name;
  for (size_t form = forms.size() - config.words.size(); form < forms.size() && step > 0; ++form)
    metadata["embeddings"].push_back({{"name", name_of_form(form)}});
  return metadata;
}

void require_finite(const TensorMap& values, int64_t step, at::ScalarType stored_as) {
  constexpr double largest_half = 65504;
  const OnHost host;
  for (const auto& [name, tensor] : values) {
    if (!std::isfinite(tensor.sum().item<double>()))
      fail(name, " is not finite after step ", step, ", so it was not saved. Lower optimizer.lr.");
    if (stored_as != at::kHalf || tensor.numel() == 0) continue;
    if (const auto largest = at::linalg_vector_norm(tensor, INFINITY).item<double>(); largest > largest_half) {
      fail(name, " has reached ", largest, ", which is not finite in fp16, so it was not exported. ",
           "Lower optimizer.lr, or choose another output.dtype.");
    }
  }
}

void require_exportable(const TensorMap& values, const RunState& state, at::ScalarType stored_as) {
  require_finite(values, state.step, stored_as);
  if (state.step >= state.steps && !state.counters.moved)
    fail("No step changed the weights, so they are not exported. Check optimizer.lr, the warm-up, and the masks.");
}

void write_exports(const Config& config, const OpenedModel& opened, const Export& what, Weights which,
                   RunFolder& folder) {
  Metadata metadata = what.metadata;
  if (!config.output.tags) metadata.erase("ss_tag_frequency");
  for (const ExportForm& form : export_forms(config)) {
    folder.add(what.step, export_name(config, what.step, which, form),
               [&](const fs::path& path) { form.write(path, opened, what.type, metadata); });
  }
}

std::vector<SavedExport> saved_exports(const Config& config) {
  const std::vector<ExportForm> forms = export_forms(config);
  const size_t first_word = forms.size() - config.words.size();
  const auto is_there = [](const fs::path& path) { return path.empty() || fs::exists(path); };
  std::map<std::pair<int64_t, Weights>, SavedExport> found;
  for (const LedgerItem& item : parse_ledger(MappedFile(config.output.dir / "ledger.jsonl").bytes())) {
    const std::string path = config.output.dir / item.name;
    for (const Weights which : exported_weights(config)) {
      if (*item.name.begin() != "exports" || !path.ends_with(name_ending(item.step, which, forms[0]))) continue;
      SavedExport one{.step = item.step, .which = which, .weights = first_word > 0 ? path : ""};
      for (size_t form = first_word; form < forms.size(); ++form)
        one.embeddings.emplace_back(path.substr(0, path.size() - forms[0].ending.size()) + forms[form].ending);
      if (is_there(one.weights) && std::ranges::all_of(one.embeddings, is_there)) found[{item.step, which}] = one;
    }
  }
  std::vector<SavedExport> all;
  all.reserve(found.size());
  for (auto& [key, one] : found) all.push_back(std::move(one));
  return all;
}

}  // namespace gesso
