// kohya's sample prompts: lines with options, TOML or JSON.

#include "files/text_file.h"
#include "import/kohya.h"
#include "import/reading.h"
#include "import/tasks.h"
#include "util/text.h"

namespace gesso::import {
namespace {

struct PromptOption {
  std::string_view letters;
  const char* name;    ///< in the TOML form
  const char* digits;  ///< of the number that its value starts with, or null if it is a text
};

constexpr const char* whole = "0123456789";
constexpr const char* decimal = "0123456789.";
constexpr std::array<PromptOption, 10> prompt_options{{{"w", "width", whole},
                                                       {"h", "height", whole},
                                                       {"d", "seed", whole},
                                                       {"s", "sample_steps", whole},
                                                       {"l", "scale", decimal},
                                                       {"g", "guidance_scale", decimal},
                                                       {"fs", "flow_shift", decimal},
                                                       {"n", "negative_prompt", nullptr},
                                                       {"ss", "sample_sampler", nullptr},
                                                       {"cn", "controlnet_image", nullptr}}};

/// An option that sd-scripts would not read keeps its dashes.
void parse_option(const std::string& text, Json& prompt) {
  const size_t space = std::min(text.find(' '), text.size());
  const std::string letters = ascii_lowercase(text.substr(0, space));
  const std::string rest = text.substr(std::min(space + 1, text.size()));
  const auto* option = std::ranges::find(prompt_options, letters, &PromptOption::letters);
  if (option != prompt_options.end()) {
    const bool is_text = option->digits == nullptr;
    const std::string value = is_text ? rest : rest.substr(0, rest.find_first_not_of(option->digits));
    if (!value.empty() && (is_text || (value != "." && std::ranges::count(value, '.') < 2))) {
      prompt[option->name] = value;
      return;
    }
  }
  prompt["--" + letters] = rest;
}

Json parse_prompt_line(const std::string& line) {
  size_t start = line.find(" --");
  Json prompt{{"prompt", line.substr(0, start)}};
  while (start != std::string::npos) {
    const size_t end = line.find(" --", start + 1);
    parse_option(line.substr(start + 3, end - start - 3), prompt);
    start = end;
  }
  return prompt;
}

Json parse_prompt_lines(const std::string& text) {
  Json prompts = Json::array();
  for (const std::string& line : split(text, "\r\n")) {
    if (!line.starts_with('#')) prompts.push_back(parse_prompt_line(line));
  }
  return prompts;
}

/// A number that Gesso cannot draw with is reported, since a sample is no reason to refuse a job.
std::optional<double> number_up_to(const Setting& setting, double most) {
  if (!setting.has_value()) return std::nullopt;
  try {
    if (const double value = setting.number(); value >= 0 && value <= most) return value;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is reported below
  }
  setting.unsupported(concat("Gesso takes a number from 0 to ", most, ", and draws this sample with its default"));
  return std::nullopt;
}

void add_prompt(Import& out, const Keys& keys) {
  constexpr double longest_side = 16384;
  const Setting guidance = keys[out.model().value("sample_guidance", "scale")];
  std::vector<Setting> used{keys["prompt"],       keys["width"], keys["height"],
                            keys["sample_steps"], keys["seed"],  guidance};
  const auto side = [&](const char* key) {
    return std::max(64.0, number_up_to(keys[key], longest_side).value_or(512));
  };
  Json prompt{{"prompt", keys["prompt"].text()}, {"size", sample_size(out, side("width"), side("height"))}};
  if (const auto steps = number_up_to(keys["sample_steps"], 1e300))
    prompt["steps"] = static_cast<int64_t>(std::clamp(*steps, 1.0, 1000.0));
  if (const auto scale = number_up_to(guidance, 100)) prompt["guidance"] = *scale;
  if (const auto seed = number_up_to(keys["seed"], 9e15)) prompt["seed"] = static_cast<int64_t>(*seed);
  if (const Setting negative = keys["negative_prompt"]; guidance.key().name == "scale") {
    if (negative.has_value()) prompt["negative"] = used.emplace_back(negative).text();
  } else if (const Setting scale = keys["scale"]; scale.stated()) {
    number_up_to(scale, 100) == 1.0
        ? scale.not_needed("at a value that changes nothing")
        : scale.unsupported("this model is drawn with its distilled guidance alone, which is --g");
  }
  if (const Setting sampler = keys["sample_sampler"]; sampler.has_value())
    prompt["sampler"] = sampler_for(out, used.emplace_back(sampler));
  if (out.model().contains("inputs")) add_sample_images(out, prompt, keys["controlnet_image"]);
  keys.dismiss_own("--*", "sd-scripts passes over this option, or this value of it");
  out.add_prompt(prompt, used);
}

}  // namespace

void import_kohya_samples(Import& out, const KohyaJob& job) {
  const Keys& args = job.args;
  const Setting source = args["sample_prompts"];
  const Setting epochs = args["sample_every_n_epochs"];
  const Setting steps = args["sample_every_n_steps"];
  if (!source.has_value() || (job.from_gui && !epochs.is_on() && !steps.is_on()))
    return args.dismiss("sample_*", "no samples are drawn");
  if (epochs.is_on()) steps.not_needed("sample_every_n_epochs takes its place");
  epochs.is_on() ? out.set("sample.every", in_epochs(epochs), epochs) : out.copy_if_on("sample.every", steps);
  copy_sampler(out, args["sample_sampler"]);

  Keys shared = out.defaults("prompt_defaults", "prompts.")
                    .with_defaults("prompts.", out.model().value("prompt_defaults", Json()));
  Json prompts;
  if (job.from_gui && source.key().scope.empty()) {  // it keeps the lines themselves
    Import::credit("sample.prompts", source);
    prompts = parse_prompt_lines(source.text());
  } else if (const auto file = out.side_file(source, "sample.prompts")) {
    prompts = matches(".toml .json", file->extension()) ? read_settings(*file) : parse_prompt_lines(read_text(*file));
  }
  if (prompts.is_object()) {
    Json defaults = prompts.at("prompt");
    prompts = defaults.at("subset");
    defaults.erase("subset");
    shared = shared.with("prompt.", defaults);
  }
  for (int64_t index = 0; const Json& prompt : prompts)
    add_prompt(out,
               shared.with(concat("prompts.", index++, "."), prompt.is_string() ? parse_prompt_line(prompt) : prompt));
}

}  // namespace gesso::import
