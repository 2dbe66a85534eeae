// kohya's sample prompts: lines with options, TOML or JSON.

#include "files/text_file.h"
#include "import/kohya.h"
#include "import/reading.h"
#include "util/text.h"

namespace gesso::import {
namespace {

/// The keys have the names of the TOML form.
Json parse_prompt_line(const std::string& line) {
  static const Json names{{"w", "width"},           {"h", "height"},         {"d", "seed"},
                          {"s", "sample_steps"},    {"l", "scale"},          {"g", "guidance_scale"},
                          {"n", "negative_prompt"}, {"ss", "sample_sampler"}};
  size_t start = line.find(" --");
  Json prompt{{"prompt", line.substr(0, start)}};
  while (start != std::string::npos) {
    const size_t end = line.find(" --", start + 1);
    const std::string option = line.substr(start + 3, end - start - 3) + " ";
    const std::string letters = ascii_lowercase(option.substr(0, option.find(' ')));
    prompt[names.value(letters, letters)] = option.substr(option.find(' '));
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

void add_prompt(Import& out, const Keys& keys) {
  const Setting guidance = keys[out.model().value("sample_guidance", "scale")];
  std::vector<Setting> used{keys["prompt"],       keys["width"], keys["height"],
                            keys["sample_steps"], keys["seed"],  guidance};
  Json prompt{{"prompt", keys["prompt"].text()},
              {"size", sample_size(out, keys["width"].number(), keys["height"].number())},
              {"steps", keys["sample_steps"].integer()},
              {"guidance", guidance.number()}};
  if (keys["seed"].has_value()) prompt["seed"] = keys["seed"].integer();
  if (guidance.key().name != "scale" && keys["scale"].stated())
    keys["scale"].unsupported("this model is drawn with its embedded guidance alone, which is --g");
  if (const Setting negative = keys["negative_prompt"]; negative.has_value() && guidance.key().name == "scale")
    prompt["negative"] = used.emplace_back(negative).text();
  if (const Setting sampler = keys["sample_sampler"]; sampler.has_value())
    prompt["sampler"] = sampler_for(out, used.emplace_back(sampler));
  out.add_prompt(prompt, used);
}

}  // namespace

void import_kohya_samples(Import& out, const Keys& args, bool from_gui) {
  const Setting source = args["sample_prompts"];
  const Setting epochs = args["sample_every_n_epochs"];
  const Setting steps = args["sample_every_n_steps"];
  if (!source.has_value() || (from_gui && !epochs.is_on() && !steps.is_on()))
    return args.dismiss("sample_*", "no samples are drawn");
  if (epochs.is_on()) steps.not_needed("sample_every_n_epochs takes its place");
  epochs.is_on() ? out.set("sample.every", in_epochs(epochs), epochs) : out.copy_if_on("sample.every", steps);
  if (const Setting sampler = args["sample_sampler"]; sampler.stated() && sampler_for(out, sampler) != "auto")
    out.set("sample.sampler", sampler_for(out, sampler), sampler);

  Keys shared = out.defaults("prompt_defaults", "prompts.")
                    .with_defaults("prompts.", out.model().value("prompt_defaults", Json()));
  Json prompts;
  if (from_gui) {  // it keeps the lines themselves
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
