#include "prediction.h"

#include <gesso/parts/single_file.h>

#include <algorithm>
#include <fstream>

namespace sdxl {
namespace {

using namespace gesso;

constexpr const char* scheduler_file = "scheduler/scheduler_config.json";

struct Marks {
  std::optional<std::string> v, epsilon;  ///< the first mark that says so
  std::optional<std::string> unknown;
  bool zero_terminal_snr = false;

  void add(const std::string& mark, const std::string& value) {
    const auto is_among = [&](std::initializer_list<const char*> words) {
      return std::ranges::find(words, plain(value)) != words.end();
    };
    auto& kind = is_among({"v", "vpred", "vprediction", "true"})
                     ? v
                     : (is_among({"epsilon", "eps", "false"}) ? epsilon : unknown);
    if (!kind) kind = &kind == &unknown ? concat(mark, " is \"", value.substr(0, 80), '"') : mark;
  }

  /// Its letters, in lower case.
  static std::string plain(std::string text) {
    std::erase_if(text, [](unsigned char letter) { return std::isalpha(letter) == 0; });
    std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
    return text;
  }
};

/// The tensors are ComfyUI's and Forge's marks, and only their presence counts. The header's are from the model spec,
/// older ComfyUI, and sd-scripts. AUTOMATIC1111 reads a YAML file of the model's name.
Marks marks_of(const StoredTensors& file) {
  Marks marks;
  const StoredTensors denoiser = file.under(parts::denoiser_tensors(file).prefix);
  const auto has = [&](const char* name) { return file.has(name) || denoiser.has(name); };
  if (has("v_pred")) marks.v = "the file's v_pred tensor";
  for (const std::string key : {"modelspec.prediction_type", "modelspec.predict_key", "ss_v_parameterization"}) {
    if (file.metadata.contains(key) && !file.metadata.at(key).empty())
      marks.add("the file's " + key, file.metadata.at(key));
  }
  const std::filesystem::path beside = std::filesystem::path(file.files.at(0)).replace_extension(".yaml");
  std::ifstream yaml(beside);
  for (std::string line; std::getline(yaml, line);) {
    const size_t colon = line.find(':');
    if (line = line.substr(0, line.find('#'));
        colon < line.size() && Marks::plain(line.substr(0, colon)) == "parameterization")
      marks.add("parameterization in " + beside.filename().string(), line.substr(colon + 1));
  }
  const auto stated = file.metadata.find("ss_zero_terminal_snr");
  marks.zero_terminal_snr = has("ztsnr") || (stated != file.metadata.end() && Marks::plain(stated->second) == "true");
  return marks;
}

Marks marks_of(const ConfigFile& scheduler) {
  Marks marks{.zero_terminal_snr = scheduler.flag("rescale_betas_zero_snr", false)};
  if (scheduler.has("prediction_type"))
    marks.add(concat("prediction_type in ", scheduler_file), scheduler.text("prediction_type"));
  return marks;
}

}  // namespace

std::vector<Option> prediction_options() {
  return {{.name = "prediction",
           .type = OptionType::text,
           .fallback = "auto",
           .help = "What the UNet predicts; auto is what the model's files say, or else epsilon",
           .words = {"auto", "epsilon", "v"}},
          {.name = "zero_terminal_snr",
           .type = OptionType::boolean,
           .fallback = "auto",
           .help = "Whether the last timestep is pure noise, for v-prediction; auto is what the model's files say",
           .words = {"auto"}}};
}

std::string settle_prediction(ModelFiles& files, const Options& options) {
  const ConfigFile scheduler = files.config(scheduler_file);
  const StoredTensors* file = files.single_file();
  const Marks marks = file != nullptr ? marks_of(*file) : marks_of(scheduler);
  const auto* stated = options.find<std::string>("prediction");
  const std::string chosen = stated != nullptr ? *stated : "auto";
  if (chosen == "auto" && marks.unknown && !marks.v) {
    fail("Gesso trains this family to predict epsilon or v, but ", *marks.unknown,
         ". If the model predicts one of those, set model.prediction to it.");
  }
  if (chosen == "epsilon" && marks.v) {
    fail("model.prediction is \"epsilon\", but ", *marks.v,
         " says that the model predicts v. Remove model.prediction, or use another model.");
  }
  const bool v = chosen == "v" || marks.v;
  const auto* asked = options.find<bool>("zero_terminal_snr");
  const bool zero_terminal_snr = asked != nullptr ? *asked : marks.zero_terminal_snr && (v || file == nullptr);

  std::vector<std::pair<std::string, Value>> changes;
  if (const std::string type = v ? "v_prediction" : "epsilon"; type != scheduler.text("prediction_type", "epsilon"))
    changes.emplace_back("prediction_type", type);
  if (zero_terminal_snr != scheduler.flag("rescale_betas_zero_snr", false)) {
    changes.emplace_back("rescale_betas_zero_snr", zero_terminal_snr);
    if (zero_terminal_snr) changes.emplace_back("timestep_spacing", "trailing");  // sampling must start at pure noise
  }
  if (!changes.empty()) files.describe(scheduler_file, scheduler.dump(parts::json_object(changes)));

  if (chosen == "auto") return marks.v.value_or(marks.epsilon.value_or("the default, since the model has no mark"));
  return v && !marks.v && marks.epsilon ? "model.prediction, though " + *marks.epsilon + " says epsilon"
                                        : "model.prediction";
}

}  // namespace sdxl
