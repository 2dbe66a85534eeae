// SimpleTuner's checkpoints, uploads and validation images.

#include <algorithm>

#include "hub/destination.h"
#include "import/reading.h"
#include "import/simpletuner.h"
#include "util/text.h"

namespace gesso::import {
namespace {

constexpr int64_t longest_run = 1'000'000'000;

/// The two do not exclude each other, so the steps' default holds beside stated epochs.
void copy_interval(Import& out, const std::string& key, const Setting& steps, const Setting& epochs) {
  if (epochs.integer() <= 0) return steps.integer() > 0 ? out.copy(key, steps) : steps.not_needed("off");
  const bool both = steps.integer() > 0;
  out.set(key, (both ? counted(steps.integer(), "step") + ", " : "") + in_epochs(epochs), epochs);
  if (both) Import::credit(key, steps);
}

/// SimpleTuner also takes the repository's address.
std::string repository_in(std::string text) {
  if (const size_t scheme = text.find("://"); scheme != std::string::npos) text.erase(0, text.find('/', scheme + 3));
  std::vector<std::string> parts = split(text.substr(0, text.find_first_of("?#")), "/");
  std::erase(parts, "huggingface.co");
  return join(parts, "/");
}

void import_push(Import& out, const Keys& args) {
  const Setting push = args["push_to_hub"];
  const Setting is_private = args["model_card_private"];
  if (!push.flag())
    return args.dismiss("push_checkpoints_to_hub hub_model_id model_card_private", "push_to_hub is off");
  const Setting name = args[args["hub_model_id"].has_value() ? "hub_model_id" : "tracker_project_name"];
  out.copy("output.hub.private", is_private);
  const Setting checkpoints = args["push_checkpoints_to_hub"];
  const std::string repository = repository_in(name.text());
  if (!is_repository_id(repository)) {
    for (const Setting& setting : {push, name, checkpoints}) {
      if (setting.is_on()) setting.unsupported("nothing is pushed until you set output.hub.repo, as owner/name");
    }
    return;
  }
  out.set("output.hub.repo", repository, name);
  Import::credit("output.hub.repo", push);
  Import::credit("output.hub.repo", checkpoints);
  checkpoints.settle(Fate::carried, checkpoints.flag() ? "Gesso pushes each export, without the optimizer's state"
                                                       : "Gesso pushes each export, and not only the last");
}

/// What only shapes the samples never stops an import.
void unless_unreadable(const Setting& setting, const std::function<void()>& work) {
  try {
    work();
  } catch (const Error&) {
    setting.unsupported("Gesso cannot read it, and samples without it");
  }
}

void copy_within(Import& out, const std::string& key, const Setting& from, double least, double most) {
  unless_unreadable(from, [&] {
    if (from.number() >= least && from.number() <= most) return out.copy(key, from);
    from.unsupported(concat(key, " takes ", least, " to ", most, ", and is left at its default"));
  });
}

void import_guidance(Import& out, const Keys& args) {
  const Setting stated = args["validation_guidance"];
  copy_within(out, "sample.guidance", stated, 0, 100);
  if (const Json scale = out.value("sample.guidance"); !scale.is_null())
    out.set("sample.guidance", usual_guidance(out, stated, scale), stated);
  if (!out.model().value("reads_real_guidance", false)) return;
  const Setting real = args["validation_guidance_real"];
  stated.settle(Fate::carried, "SimpleTuner draws this model at validation_guidance_real, or else at 4");
  unless_unreadable(real, [&] {
    if (real.number() > 1) copy_within(out, "sample.guidance", real, 0, 100);
  });
}

/// "1024", "832x1216" or several with commas. A lone number below 128 is in megapixels.
std::vector<std::string> sample_sizes(const Import& out, const Setting& stated) {
  std::vector<std::string> sizes;
  unless_unreadable(stated, [&] {
    const Json& value = stated.key().value;
    for (const std::string& size : split(value.is_array() ? to_text(value) : stated.text(), ",[]\"")) {
      SourceKey one{.value = size};
      std::vector<double> sides = Setting(one).numbers();
      if (sides.size() == 1 && sides[0] < 128) sides[0] = sides[0] < 2 ? 1024 : static_cast<int>(sides[0]) * 1000;
      if (sides.size() > 2 || std::ranges::min(sides) <= 0 || std::ranges::max(sides) > 8192) stated.reject("a size");
      sizes.push_back(sample_size(out, sides.front(), sides.back()));
    }
  });
  return sizes.empty() ? std::vector<std::string>{"auto"} : sizes;
}

void import_samples(Import& out, const Keys& args) {
  std::vector<Setting> prompts;
  if (!args["validation_disable"].flag()) {
    if (args["validation_prompt"].has_value()) prompts.push_back(args["validation_prompt"]);
    unless_unreadable(args["user_prompt_library"], [&] {
      if (const auto file = out.side_file(args["user_prompt_library"], "sample.prompts"))
        std::ranges::copy(out.defaults("").with("user_prompt_library.", read_settings(*file)).own(),
                          std::back_inserter(prompts));
    });
    if (const Setting library = args["validation_prompt_library"]; library.is_on())
      library.unsupported("Gesso has no prompts of its own; write sample.prompts");
  }
  if (prompts.empty()) return args.dismiss("validat* user_prompt_library", "no samples are drawn");

  const std::vector<std::string> sizes = sample_sizes(out, args["validation_resolution"]);
  for (const Setting& prompt : prompts) {
    const Json& value = prompt.key().value;
    SourceKey words{.value = value.contains("prompt") ? value["prompt"] : value};
    unless_unreadable(prompt, [&] {
      for (const std::string& size : sizes)
        out.add_prompt({{"prompt", Setting(words).text()}, {"size", size}}, {prompt, args["validation_resolution"]});
    });
  }
  const Setting epochs = args["validation_epoch_interval"];
  const Setting steps = args["validation_step_interval validation_steps"];
  unless_unreadable(epochs.has_value() ? epochs : steps, [&] { copy_interval(out, "sample.every", steps, epochs); });
  import_guidance(out, args);
  const Setting sampler = args["validation_noise_scheduler"];
  unless_unreadable(sampler, [&] { copy_sampler(out, sampler); });
  copy_within(out, "sample.steps", args["validation_num_inference_steps"], 1, 1000);
  if (const Setting seed = args["validation_seed"]; seed.has_value()) {
    copy_within(out, "sample.seed", seed, 0, 1e18);
  } else if (!out.value("train.seed").is_null()) {
    out.copy("sample.seed", args["seed"]);
  }
  const Setting negative = args["validation_negative_prompt"];
  if (!matches(out.model().value("ignores", ""), negative.key().name))
    unless_unreadable(negative, [&] { out.copy("sample.negative", negative); });
}

}  // namespace

void import_simpletuner_outputs(Import& out, const Keys& args) {
  out.copy_path("output.dir", args["output_dir"]);
  copy_interval(out, "output.save_every", args["checkpoint_step_interval checkpointing_steps"],
                args["checkpoint_epoch_interval"]);
  const Setting limit = args["checkpoints_total_limit"];
  limit.integer() > 0 ? out.copy("output.keep", limit) : out.set("output.keep", longest_run, limit, "all are kept");
  import_push(out, args);
  copy_wandb(out, args["report_to"], args["tracker_project_name"], "simpletuner");
  import_samples(out, args);
}

}  // namespace gesso::import
