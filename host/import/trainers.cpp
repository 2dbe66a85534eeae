// Tells the trainers' files apart, and holds what their settings have in common.

#include "import/trainers.h"

#include <boost/algorithm/string/replace.hpp>

#include <cmath>

#include "import/reading.h"
#include "import/shell_words.h"
#include "util/text.h"

namespace gesso::import {
namespace {

bool has_any(const Json& table, const std::string& patterns) {
  if (table.is_array()) return std::ranges::any_of(table, [&](const Json& entry) { return has_any(entry, patterns); });
  const Json flat = dotted(table);
  auto entries = flat.items();  // before nlohmann 3.11, a constant one has no iterators
  return table.is_object() &&
         std::any_of(entries.begin(), entries.end(), [&](const auto& entry) { return matches(patterns, entry.key()); });
}

std::optional<KohyaFiles> find_command(const std::string& text) {
  const auto is_script = [](const std::string& word) {
    return matches("*train*.py *fine_tune.py", fs::path(portable_path(word)).filename());
  };
  if (std::ranges::none_of(split(text, " \t\n\"'"), is_script)) return std::nullopt;
  std::optional<KohyaFiles> found;
  for (const std::vector<std::string>& words : split_commands(text)) {
    const auto script = std::ranges::find_if(words, is_script);
    if (script == words.end() || script + 1 == words.end() || !script[1].starts_with("--")) continue;
    if (found) fail("It has more than one training command. Save the one to import in a file of its own.");
    found = {.command = parse_flags({script + 1, words.end()}),
             .launcher = parse_flags({words.begin(), script}),
             .script = fs::path(portable_path(*script)).filename()};
  }
  return found;
}

bool looks_like_prompts(const std::string& text, const fs::path& file) {
  return matches("*prompt* *sample*", file.filename()) ||
         std::ranges::any_of(std::array{" --w ", " --h ", " --n ", " --d ", " --l ", " --s "},
                             [&](const char* option) { return text.find(option) != std::string::npos; });
}

std::unique_ptr<Import> convert(const std::string& text, const Places& places, Catalog& catalog) {
  const fs::path& file = places.file;
  std::unique_ptr<Import> out;
  const auto from = [&](const char* trainer) -> Import& {
    return *(out = std::make_unique<Import>(trainer, places, catalog));
  };
  // A log shows the command too, but the config file that it names is long gone.
  const bool shows_config = text.find("Showing toml") != std::string::npos || trim(text).starts_with('{');
  const auto command = shows_config ? std::nullopt : find_command(boost::replace_all_copy(text, "\u00a0", " "));
  const Json settings = !command && looks_like_settings(text) ? parse_settings(text, file.filename()) : Json();
  if (command) {
    import_kohya(from("kohya"), *command);
  } else if (settings.is_array() && has_any(settings, "instance_data_dir dataset_type")) {
    import_simpletuner(from("simpletuner"), Json::object(), settings);
  } else if (settings.is_object() && has_any(settings, "*model_family *data_backend_config")) {
    import_simpletuner(from("simpletuner"), settings, {});
  } else if (settings.is_object() && has_any(settings, "__version training_method base_model_name")) {
    import_onetrainer(from("onetrainer"), settings);
  } else if (settings.contains("datasets")) {
    import_kohya(from("kohya"), {.datasets = settings});
  } else if (settings.is_object() && has_any(settings,
                                             "*pretrained_model_name_or_path *network_* *train_data_dir "
                                             "*dataset_config *optimizer_type *optimizer_args")) {
    import_kohya(from("kohya"), {.config = settings});
  } else if (settings.is_null() ? looks_like_prompts(text, file) : has_any(settings, "prompt prompt.subset")) {
    import_kohya(from("kohya"), {.prompts = file});
  } else if (settings.contains("model") && settings.contains("data")) {
    fail("It is already a config of Gesso's. Run `gesso train` on it.");
  } else {
    fail(
        "It is not a config of SimpleTuner, kohya or OneTrainer, nor a saved kohya command. Name the trainer's main "
        "config.");
  }
  out->finish();
  return out;
}

}  // namespace

std::unique_ptr<Import> import_text(const std::string& text, const Places& places, Catalog& catalog) {
  try {
    return convert(text, places, catalog);
  } catch (const Error& error) {
    fail("Cannot import ", places.file.string(), ", and nothing was written. ", error.what());
  } catch (const Json::exception& error) {
    fail("Cannot import ", places.file.string(),
         ", and nothing was written. It is not laid out as its trainer writes it (", error.what(),
         "). Save it again from there.");
  }
}

int64_t side_of_area(const Setting& size) {
  const std::vector<double> sides = size.numbers();
  if (sides.size() > 2 || std::ranges::min(sides) <= 0) size.reject("a side, or a width and a height");
  return std::llround(std::sqrt(sides.front() * sides.back()));
}

void copy_float_type(Import& out, const std::string& key, const Setting& from) {
  if (!from.has_value()) return;
  for (const auto& [type, spellings] : {std::pair("fp16", "fp16 float16 float_16"),
                                        {"bf16", "bf16 bfloat16 bfloat_16"},
                                        {"fp32", "fp32 no float float32 float_32 tfloat_32"}}) {
    if (matches(spellings, from.word())) return out.set(key, type, from);
  }
  from.unsupported(key + " takes fp32, fp16 or bf16, and is left to auto");
}

void copy_schedule(Import& out, const Setting& name) {
  const bool same = matches("constant linear cosine cosine_with_restarts polynomial warmup_stable_decay", name.word());
  const std::string nearest = matches("*cosine* sine rex inverse_sqrt", name.word()) ? "cosine" : "constant";
  out.set("scheduler.name", same ? name.word() : nearest, name);
  if (!same && !matches("constant_with_warmup cosine_with_min_lr adafactor*", name.word()))
    name.unsupported("Gesso has no such schedule, and uses " + nearest);
}

std::string sample_size(const Import& out, double width, double height) {
  const int64_t multiple = out.model().value("size_multiple", 16);
  const auto side = [&](double length) { return std::max<int64_t>(1, std::llround(length) / multiple) * multiple; };
  return concat(side(width), "x", side(height));
}

std::string sampler_for(const Import& out, const Setting& name) {
  const Json samplers = out.model().value("samplers", Json::object());
  for (const auto& [sampler, spellings] : samplers.items()) {
    if (matches(spellings, name.word())) return sampler;
  }
  samplers.empty() ? name.not_needed("this model has one sampler")
                   : name.unsupported("Gesso has no such sampler, and draws samples with the model's own");
  return "auto";
}

}  // namespace gesso::import
