#include "run/grid.h"

#include <gesso/family.h>

#include "data/input_rules.h"
#include "files/safetensors.h"
#include "trainables/adapter_reader.h"
#include "trainables/attach.h"
#include "trainables/embedding_files.h"

namespace gesso {
namespace {

/// Whether each export is opened as a model, and not attached to one.
bool trains_networks(const Config& config) { return config.trains(Trainable::Kind::weights); }

/// The exported folder has all parts and their configs, so the options that complete a single file do not apply.
Config with_model(Config config, const fs::path& folder) {
  config.model = folder;
  config.tokenizers.clear();
  for (const Option& option : config.family.component->options()) {
    if (option.type == OptionType::path) config.family.options.set(option.name, {});
  }
  config.family.options.set("distilled", {});
  return config;
}

std::vector<Tensor> denoise_all(const Sampler& sampler, const OpenedModel& opened, const std::vector<SampleJob>& jobs,
                                const EncodedPrompts& encoded, Progress& progress) {
  std::vector<Tensor> latents;
  latents.reserve(jobs.size());
  for (const SampleJob& job : jobs) latents.push_back(sampler.denoise(opened, job, encoded, progress).cpu());
  return latents;
}

}  // namespace

Grid::Grid(const Config& config, std::vector<SavedExport> exports, std::vector<double> strengths,
           const std::vector<Prompt>& prompts, AdapterKinds readers)
    : config_(config),
      exports_(std::move(exports)),
      strengths_(std::move(strengths)),
      readers_(std::move(readers)),
      base_(open_for_sampling(config, std::nullopt)),
      variants_(1) {
  for (size_t column = 1; column <= exports_.size(); ++column) {
    for (size_t strength = 0; strength < strengths_.size(); ++strength) variants_.push_back({column, strength});
    const fs::path& weights = exports_[column - 1].weights;
    if (trains_networks(config)) {
      const OpenedModel opened = open({.column = column});
      for (const auto& network : opened.networks()) opened.tensors(*network);
    } else if (!weights.empty()) {
      const Safetensors checked(weights);
    }
  }
  const auto settle_all = [&](const OpenedModel& opened) {
    const InputRules rules = input_rules(opened);
    for (const Prompt& prompt : prompts) {
      if (prompt.images.empty() && rules.least > 0)
        fail(rules.describe(), ", but the prompt has none. Pass --set sample.images=/full/path.");
      jobs_.push_back(settle(prompt, opened, config.data.at(0).largest_resolution(opened.info().resolution)));
    }
  };
  trains_networks(config) ? settle_all(open(variants_.at(1))) : settle_all(base_);
  base_jobs_ = jobs_;
  for (SampleJob& job : base_jobs_) {
    if (input_rules(base_).most == 0) job.images.clear();
  }
}

OpenedModel Grid::open(Variant variant) const {
  const fs::path& folder = exports_[variant.column - 1].weights;
  if (config_.is_frozen(Role::side_network)) return open_for_sampling(with_model(config_, folder), std::nullopt);
  return open_for_sampling(
      config_, SideChoice{.path = folder, .scale = strengths_[variant.strength], .family = config_.family.name});
}

void Grid::attach(const OpenedModel& opened, Variant variant, at::Device device) const {
  detach_adapters(opened);
  if (variant.column == 0) return;
  if (config_.trains(Trainable::Kind::adapter))
    attach_file(opened, exports_[variant.column - 1].weights, readers_, {device, strengths_[variant.strength]});
  for (const fs::path& file : exports_[variant.column - 1].embeddings) attach_embedding(opened, file, device);
}

// Only an encoder that the run trained sees a prompt again for each export.
Grid::Latents Grid::denoise_with_adapters(const Sampler& sampler, const EncodedPrompts& plain,
                                          Progress& progress) const {
  const at::Device device = sampler.device().get();
  std::vector encoded(variants_.size(), plain);
  for (const TextEncoder* encoder : base_.model().text_encoders()) {
    if (!is_trained(*encoder, config_)) continue;
    const auto loaded = sampler.load(base_, *encoder);
    for (size_t i = 1; i < variants_.size(); ++i) {
      attach(base_, variants_[i], device);
      sampler.encode_again(*encoder, encoded[i]);
    }
  }
  const auto denoiser = sampler.load_denoiser(base_);
  Latents latents;
  for (size_t i = 0; i < variants_.size(); ++i) {
    attach(base_, variants_[i], device);
    latents.push_back(denoise_all(sampler, base_, jobs_, encoded[i], progress));
  }
  detach_adapters(base_);
  return latents;
}

Grid::Latents Grid::denoise_with_networks(const Sampler& sampler, EncodedPrompts encoded, Progress& progress) const {
  const auto denoise_with = [&](const OpenedModel& opened, const std::vector<SampleJob>& jobs) {
    sampler.device().release_unused();
    const auto denoiser = sampler.load_denoiser(opened);
    return denoise_all(sampler, opened, jobs, encoded, progress);
  };
  Latents latents{denoise_with(base_, base_jobs_)};
  for (const Variant variant : std::span(variants_).subspan(1)) {
    const OpenedModel opened = open(variant);
    attach(opened, variant, sampler.device().get());
    if (std::ranges::count(config_.trainables, Role::text_encoder, &Trainable::role) > 0) encoded.texts.clear();
    sampler.encode(opened, jobs_, encoded);
    latents.push_back(denoise_with(opened, jobs_));
  }
  return latents;
}

void Grid::draw(const std::function<void(Variant, size_t, const Tensor&)>& take) const {
  base_.check_files();
  const Sampler sampler(config_);
  EncodedPrompts plain;
  sampler.encode(base_, base_jobs_, plain);
  const Latents latents = [&] {
    int64_t steps = 0;
    for (const SampleJob& job : jobs_) steps += job.steps * std::ssize(variants_);
    Progress progress("Sampling", 0, steps);
    return trains_networks(config_) ? denoise_with_networks(sampler, plain, progress)
                                    : denoise_with_adapters(sampler, plain, progress);
  }();
  const Loaded decoder = sampler.load_decoder(base_);
  for (size_t i = 0; i < variants_.size(); ++i) {
    for (size_t prompt = 0; prompt < jobs_.size(); ++prompt)
      take(variants_[i], prompt, sampler.decode(base_, latents[i][prompt].to(sampler.device().get()), jobs_[prompt]));
  }
}

}  // namespace gesso
