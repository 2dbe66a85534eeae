// Tells the trainers' files apart, and holds what their settings have in common.

#include "import/trainers.h"

#include <boost/algorithm/string/replace.hpp>

#include <cmath>
#include <set>

#include "config/check.h"
#include "import/reading.h"
#include "import/shell_words.h"
#include "util/text.h"

namespace gesso::import {
namespace {

struct Trainer {
  const char* rules;
  bool (*recognises)(const Input&);
  void (*convert)(Import&, const Input&);
};

constexpr std::array<Trainer, 6> trainers{{{"ai-toolkit", is_ai_toolkit, import_ai_toolkit},
                                           {"diffusers", is_diffusers, import_diffusers},
                                           {"musubi-tuner", is_musubi, import_musubi},
                                           {"simpletuner", is_simpletuner, import_simpletuner},
                                           {"onetrainer", is_onetrainer, import_onetrainer},
                                           {"kohya", is_kohya, import_kohya}}};

bool is_script(const std::string& word) {
  return matches("*train*.py *fine_tune.py textual_inversion*.py", fs::path(portable_path(word)).filename());
}

/// `python -m package.script` becomes `python script.py`.
std::vector<std::string> with_modules_as_files(std::vector<std::string> words) {
  const auto flag = std::ranges::find(words, "-m");
  if (flag == words.end() || flag + 1 == words.end()) return words;
  const std::string file = flag[1].substr(flag[1].rfind('.') + 1) + ".py";
  if (is_script(file)) *words.erase(flag) = file;
  return words;
}

void find_command(Input& input) {
  const std::string text = boost::replace_all_copy(input.text, "\u00a0", " ");
  if (std::ranges::none_of(with_modules_as_files(split(text, " \t\n\"'")), is_script)) return;
  for (const std::vector<std::string>& command : split_commands(text)) {
    const std::vector<std::string> words = with_modules_as_files(command);
    const auto script = std::ranges::find_if(words, is_script);
    if (script == words.end() || script + 1 == words.end() || !script[1].starts_with("--")) continue;
    if (!input.script.empty())
      fail("It has more than one training command. Save the one to import in a file of its own.");
    input.script = fs::path(portable_path(*script)).filename();
    input.flags = parse_flags({script + 1, words.end()});
    input.launcher = parse_flags({words.begin(), script});
  }
}

std::unique_ptr<Import> convert(const std::string& text, const Places& places, Catalog& catalog) {
  Input input{.file = places.file, .text = text};
  // A log shows the command too, but the config file that it names is long gone. A YAML job may have one in a comment.
  const auto has = [&](const char* part) { return concat("\n", text).find(part) != std::string::npos; };
  if (!has("Showing toml") && !has("\njob:") && !trim(text).starts_with('{')) find_command(input);
  if (input.script.empty() && looks_like_settings(text)) input.settings = parse_settings(text, input.file.filename());
  for (const Trainer& trainer : trainers) {
    if (!trainer.recognises(input)) continue;
    auto out = std::make_unique<Import>(trainer.rules, places, catalog);
    trainer.convert(*out, input);
    out->finish();
    return out;
  }
  if (input.settings.contains("model") && input.settings.contains("data"))
    fail("It is already a config of Gesso's. Run `gesso train` on it.");
  if (!input.script.empty()) {
    fail("It runs ", input.script, ", which is no script of kohya's, musubi-tuner's or diffusers' that Gesso knows. ",
         "If it is a renamed copy of one, put the original name in the command.");
  }
  fail("It is not a config of kohya, musubi-tuner, ai-toolkit, SimpleTuner or OneTrainer, nor a saved command of ",
       "kohya's, musubi-tuner's or diffusers' scripts. Name the trainer's main config.");
}

}  // namespace

bool has_any(const Json& table, const std::string& patterns) {
  if (table.is_array()) return std::ranges::any_of(table, [&](const Json& entry) { return has_any(entry, patterns); });
  const Json flat = dotted(table);
  auto entries = flat.items();  // before nlohmann 3.11, a constant one has no iterators
  return table.is_object() &&
         std::any_of(entries.begin(), entries.end(), [&](const auto& entry) { return matches(patterns, entry.key()); });
}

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

void copy_buckets(Import& out, const std::string& data, const Setting& buckets, const Setting& size) {
  if (!buckets.stated() && !size.has_value()) return;
  const std::vector<double> sides = size.has_value() ? size.numbers() : std::vector{0.0};
  if (buckets.flag() || sides.front() == sides.back()) return out.set(data + "buckets", buckets.flag(), buckets);
  buckets.unsupported("without buckets Gesso crops only squares, so it keeps each image's aspect at the same area");
}

std::vector<double> set_resolutions(Import& out, const std::string& data, const std::vector<double>& sides,
                                    const Setting& from) {
  std::set<int64_t> taken;
  std::vector<double> others;
  for (const double side : sides) {
    if (side != std::trunc(side) || std::fabs(side) > 1e9) from.reject("one or more whole numbers");
    if (taken.size() == longest_list || !taken.insert(std::llround(side)).second) others.push_back(side);
  }
  out.set(data + "resolution", taken.size() == 1 ? Json(*taken.begin()) : Json(taken), from);
  return others;
}

void copy_wandb(Import& out, const Setting& choice, const Setting& project, const std::string& usual) {
  if (!choice.is_on()) return;
  const auto asks = [](const std::string& word) { return matches("wandb all true yes on 1", word); };
  if (std::ranges::none_of(split(to_text(choice.key().value), "[], \""), asks)) return;
  out.set("trackers.wandb", project.has_value() ? project.text() : usual, project.has_value() ? project : choice);
  Import::credit("trackers.wandb", choice);
  choice.settle(Fate::carried, "the key comes from WANDB_API_KEY");
}

void copy_no_metadata(Import& out, const Setting& flag) {
  if (flag.flag())
    out.set("output.tags", false, flag, "the captions' tags stay out, and the other metadata is written");
}

bool copy_lr_ratio(Import& out, const Setting& ratio) {
  if (!ratio.is_on()) return false;
  if (out.value("optimizer.lr").is_null()) {
    ratio.not_needed("the optimizer sets its own rate");
    return false;
  }
  if (!matches("lora locon dora", out.value("adapter.name"))) {
    ratio.unsupported("Gesso has LoRA+ for a LoRA, a LoCon or a DoRA only");
    return false;
  }
  out.copy("adapter.lr_ratio", ratio);
  return true;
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

void copy_dynamic_shift(Import& out, const Setting& from) {
  out.set("objective.shift", out.model().value("dynamic_shift", "resolution"), from,
          out.model().value("on_dynamic_shift", ""));
}

double usual_guidance(const Import& out, const Setting& from, double scale) {
  if (!out.model().contains("adds_guidance_above")) return scale;
  from.settle(Fate::carried, "where it turns CFG on, the usual scale is one more");
  return scale > out.model()["adds_guidance_above"].get<double>() ? std::min(scale + 1, 100.0) : 1;
}

bool trains_clip(const Import& out, const Setting& wish) {
  if (out.model().value("has_clip", true)) return wish.flag();
  if (wish.flag()) wish.unsupported("Gesso does not train this model's text encoder");
  return false;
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

void copy_sampler(Import& out, const Setting& name) {
  if (!name.has_value()) return;
  if (const std::string sampler = sampler_for(out, name); sampler != "auto") out.set("sample.sampler", sampler, name);
}

}  // namespace gesso::import
