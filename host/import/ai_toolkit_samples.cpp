// ai-toolkit's samples: texts or tables, either with options such as --w 768 after the prompt.

#include <cmath>

#include "import/ai_toolkit.h"
#include "import/tasks.h"
#include "util/text.h"

namespace gesso::import {
namespace {

constexpr size_t most_prompts = 200;
constexpr size_t longest_prompt = 10'000;

/// If it is a number within bounds. No sample stops an import, so another value is only reported.
std::optional<Setting> usable(const Setting& setting, double least, double most) {
  if (!setting.has_value()) return std::nullopt;
  try {
    if (setting.number() < least || setting.number() > most) setting.reject("within bounds");
    return setting;
  } catch (const Error&) {
    setting.unsupported(concat("Gesso takes a number from ", least, " to ", most, " here, and passes this over"));
    return std::nullopt;
  }
}

/// A text is cut at each --, wherever that stands. Gives the options by their flags, of which the last counts.
Json take_options(std::string& text) {
  Json options = Json::object();
  const size_t first = text.find("--");
  for (size_t start = first; start != std::string::npos;) {
    const size_t end = text.find("--", start + 2);
    const std::string_view option = std::string_view(text).substr(start, end - start);
    const size_t space = std::min(option.find(' '), option.size());
    options[std::string(trim(option.substr(0, space)))] = trim(option.substr(space));
    start = end;
  }
  text = std::string(trim(std::string_view(text).substr(0, first)));
  return options;
}

class Samples {
 public:
  Samples(Import& out, const Keys& args)
      : out_(out), args_(args), takes_negative_(!matches(out.model().value("ignores", ""), "sample.neg")) {
    share("sample.steps", "sample.sample_steps", 1, 1000);
    share("sample.guidance", "sample.guidance_scale", 0, 100);
    share("sample.seed", "sample.seed", 0, 1e15);
    first_seed_ = seed_ = out_.value("sample.seed").is_null() ? 0 : out_.value("sample.seed").get<int64_t>();
    out_.set("sample.size", size_of(out_.defaults("")), args["sample.width"]);
    Import::credit("sample.size", args["sample.height"]);
    if (const Setting negative = args["sample.neg"]; takes_negative_ && is_text(negative))
      out_.set("sample.negative", negative.text(), negative);
  }

  /// `keys` are the sample's own, and `source` has its text.
  void add(const Keys& keys, const std::string& scope, const Setting& source, const Setting& text) {
    if (count_ == most_prompts || to_text(text.key().value).size() > longest_prompt) {
      source.unsupported(concat("Gesso imports ", most_prompts, " prompts, of up to ", longest_prompt, " bytes"));
      return keys.dismiss_own("*", "this prompt is left out");
    }
    if (text.key().value.is_structured() || text.key().value.is_null()) {
      source.unsupported("a prompt that is no text is left out; put it in quotes");
      return keys.dismiss_own("*", "this prompt is left out");
    }
    const Setting trigger = common_trigger(out_, args_);
    std::string words = with_trigger_word(text, trigger);
    if (words != text.text()) {
      trigger.has_value() ? Import::credit("sample.prompts", trigger)
                          : source.settle(Fate::carried, "there is no trigger_word, so [trigger] is left out");
    }
    const Keys all = keys.with(scope, take_options(words));
    Json prompt{{"prompt", words}};
    if (const std::string size = size_of(all); out_.value("sample.size") != size) prompt["size"] = size;
    if (const auto steps = own(all, "--s --steps sample_steps", 1, 1000)) prompt["steps"] = std::llround(*steps);
    if (const auto guidance = own(all, "--l --cfg guidance_scale", 0, 100)) prompt["guidance"] = *guidance;
    if (const int64_t seed = next_seed(all); seed != first_seed_) prompt["seed"] = seed;
    if (const Setting negative = all["--n neg"]; takes_negative_ && is_text(negative)) {
      prompt["negative"] = negative.text();
      Import::credit("sample.prompts", negative);
    }
    if (out_.model().contains("inputs")) add_images(prompt, all);
    out_.add_prompt(prompt, {source});
    settle_ai_toolkit(out_, all);
  }

 private:
  static bool is_text(const Setting& setting) { return setting.key().value.is_string() && setting.has_value(); }

  void add_images(Json& prompt, const Keys& keys) {
    for (const char* names : {"ctrl_img_1 --ctrl_img ctrl_img", "ctrl_img_2", "ctrl_img_3"}) {
      if (const Setting image = keys[names]; is_text(image)) add_sample_images(out_, prompt, image);
    }
  }

  /// A stated value that cannot be used gives way to Gesso's default.
  void share(const std::string& key, const std::string& name, double least, double most) {
    const auto setting = usable(args_[name], least, most);
    if (!setting) return;
    out_.set(key, key == "sample.guidance" ? Json(setting->number()) : Json(std::llround(setting->number())), *setting);
  }

  static std::optional<double> own(const Keys& keys, const std::string& names, double least, double most) {
    const auto setting = usable(keys[names], least, most);
    if (setting) Import::credit("sample.prompts", *setting);
    return setting ? std::optional(setting->number()) : std::nullopt;
  }

  std::string size_of(const Keys& keys) const {
    const auto side = [&](const std::string& flag, const std::string& name) {
      const auto common = usable(args_["sample." + name], 1, 16384);
      return std::max(64.0, own(keys, concat(flag, " ", name), 1, 16384).value_or(common ? common->number() : 512));
    };
    return sample_size(out_, side("--w", "width"), side("--h", "height"));
  }

  /// A sample's own seed stays for those after it, unless the seed walks. That of --d does not.
  int64_t next_seed(const Keys& keys) {
    const Setting walks = args_["sample.walk_seed"];
    if (walks.is_on()) {
      seed_ = first_seed_ + static_cast<int64_t>(count_);
      Import::credit("sample.prompts", walks);
    }
    ++count_;
    if (const auto seed = own(keys, "seed", 0, 1e15)) seed_ = std::llround(*seed);
    const auto option = own(keys, "--d --seed", 0, 1e15);
    return option ? std::llround(*option) : seed_;
  }

  Import& out_;
  const Keys& args_;
  bool takes_negative_;
  size_t count_ = 0;
  int64_t first_seed_ = 0, seed_ = 0;
};

}  // namespace

void import_ai_toolkit_samples(Import& out, const Keys& args, const Json& samples) {
  const Setting prompts = args["sample.prompts"];
  const Setting disabled = args["train.disable_sampling"];
  const auto list = [](const Json& value) { return value.is_array() ? value : Json::array({value}); };
  const Json tables = samples.is_null() ? Json::array() : list(samples);
  std::vector<Keys> entries;
  for (const Json& table : tables) {
    entries.push_back(out.defaults("").with(concat("sample.samples.", entries.size(), "."),
                                            table.is_object() ? dotted(table) : Json{{"prompt", table}}));
  }
  if (disabled.flag() || (entries.empty() && !prompts.has_value())) {
    for (const Keys& keys : entries) keys.dismiss_own("*", "no samples are drawn");
    return args.dismiss("sample.* first_sample.* train.disable_sampling", "no samples are drawn");
  }
  Samples drawn(out, args);
  for (size_t i = 0; const Keys& keys : entries) {
    // An empty prompt is drawn too.
    const std::vector<Setting> own = keys.own();
    const auto found = std::ranges::find(own, "prompt", [](const Setting& setting) { return setting.key().name; });
    const Setting prompt = found != own.end() ? *found : keys["prompt"];
    drawn.add(keys, concat("sample.samples.", i++, "."), prompt, prompt);
    settle_ai_toolkit(out, keys);
  }
  if (!entries.empty()) prompts.not_needed("sample.samples takes its place");
  for (size_t i = 0; const Json& line : entries.empty() ? list(prompts.key().value) : Json::array()) {
    SourceKey text{.name = prompts.key().name, .value = line};
    drawn.add(out.defaults("").with("", Json()), concat("sample.prompts.", i++, "."), prompts, Setting(text));
  }
  if (const auto every = usable(args["sample.sample_every"], 0, 1e9))
    out.set("sample.every", ai_toolkit_updates(args, *every), *every);
  copy_sampler(out, args["sample.sampler"]);
}

}  // namespace gesso::import
