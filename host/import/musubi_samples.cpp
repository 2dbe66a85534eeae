// musubi-tuner's sample prompts: lines with options, TOML or JSON.

#include <boost/algorithm/string/replace.hpp>

#include "files/text_file.h"
#include "import/musubi.h"
#include "import/reading.h"
#include "import/tasks.h"
#include "util/text.h"

namespace gesso::import {
namespace {

constexpr size_t most_prompts = 1000;

/// Of a number, the script reads the digits at the start. An option without any keeps its letters as its name.
Json read_line(const Json& rules, const std::string& line) {
  Json keys = Json::object();
  for (size_t start = 0, end = 0; end != std::string::npos; start = end + 3) {
    end = line.find(" --", start);
    const std::string part = line.substr(start, end - start);
    const size_t space = std::min(part.find(' '), part.size());
    const std::string letters = ascii_lowercase(part.substr(0, space));
    std::string value(trim(std::string_view(part).substr(space)));
    std::string name = rules["line_texts"].value(letters, "--" + letters);
    for (const auto& [table, digits] : {std::pair("line_integers", "0123456789"), {"line_numbers", "0123456789."}}) {
      if (!rules[table].contains(letters) || value.find_first_of(digits) != 0) continue;
      name = rules[table][letters];
      value.resize(std::min(value.find_first_not_of(digits), value.size()));
    }
    if (start > 0 && name == "control_image_path") {
      keys[name].push_back(value);
    } else {
      keys[start == 0 ? "prompt" : name] = start == 0 ? part : value;
    }
  }
  return keys;
}

/// No value of a sample's stops an import.
std::optional<double> number_within(const Setting& setting, double least, double most) {
  if (!setting.has_value()) return std::nullopt;
  try {
    const double value = std::clamp(setting.number(), least, most);
    Import::credit("sample.prompts", setting);
    if (value != setting.number()) setting.settle(Fate::carried, concat("it is out of range, and became ", value));
    return value;
  } catch (const Error&) {
    setting.unsupported("it is no number, so the sample is drawn without it");
    return std::nullopt;
  }
}

void import_prompt(Import& out, const Keys& keys, const Setting& source) {
  const auto whole = [](double value) { return static_cast<int64_t>(value); };
  const auto side = [&](const char* name) { return number_within(keys[name], 16, 8192).value_or(256); };
  Json prompt{{"prompt", keys["prompt"].text()}, {"size", sample_size(out, side("width"), side("height"))}};
  if (const auto steps = number_within(keys["sample_steps"], 1, 1000)) prompt["steps"] = whole(*steps);
  const Setting scale = keys[out.model().value("sample_guidance", "cfg_scale")];
  if (out.model().value("cfg_needs_negative", false) && !keys["negative_prompt"].has_value()) {
    prompt["guidance"] = 1.0;
    scale.not_needed("without a negative prompt the script draws without CFG");
  } else if (const auto guidance = number_within(scale, 0, 100)) {
    prompt["guidance"] = usual_guidance(out, scale, *guidance);
  }
  if (const auto seed = number_within(keys["seed"], 0, 9e15)) prompt["seed"] = whole(*seed);
  if (keys["negative_prompt"].has_value()) prompt["negative"] = keys["negative_prompt"].text();
  if (out.model().contains("inputs")) add_sample_images(out, prompt, keys["control_image_path"]);
  out.add_prompt(prompt, {source, keys["prompt"], keys["negative_prompt"]});
  keys.dismiss_own("--*", "the script passes over it too");
  if (const Setting shift = keys["discrete_flow_shift"]; shift.has_value())
    shift.unsupported("Gesso draws samples with the model's own shift");
}

}  // namespace

void import_musubi_samples(Import& out, const Keys& args) {
  const Setting source = args["sample_prompts"];
  const Setting first = args["sample_at_first"];
  if (!source.has_value()) return args.dismiss("sample_*", "there are no prompts");
  if (first.flag()) first.not_needed("Gesso always draws samples before the first step");
  if (!copy_intervals(out, "sample.every", args["sample_every_n_steps"], args["sample_every_n_epochs"]) &&
      !first.flag())
    return source.not_needed("without an interval the script draws no samples");
  const auto file = out.side_file(source, "sample.prompts");
  if (!file) return;

  Keys shared = out.defaults("prompt_defaults", "prompts.")
                    .with_defaults("prompts.", out.model().value("prompt_defaults", Json()));
  Json prompts = Json::array();
  if (!matches(".toml .json", file->extension())) {
    prompts = split(boost::replace_all_copy(read_text(*file), "\u00a0", " "), "\n");
  } else if (prompts = read_settings(*file); prompts.is_object()) {
    Json common = prompts.at("prompt");
    prompts = common.at("subset");
    common.erase("subset");
    shared = shared.with("prompt.", common);
  }
  size_t count = 0;
  for (const Json& entry : prompts) {
    if (entry.is_string() && entry.get<std::string>().starts_with('#')) continue;
    if (count == most_prompts) return source.unsupported(concat("only its first ", most_prompts, " prompts are drawn"));
    const Json keys = entry.is_string() ? read_line(out.rules(), entry) : entry;
    import_prompt(out, shared.with(concat("prompts.", count++, "."), keys), source);
  }
}

}  // namespace gesso::import
