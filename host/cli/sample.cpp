#include <gesso/log.h>

#include <iostream>

#include "cli/commands.h"
#include "config/components.h"
#include "data/pixels.h"
#include "files/atomic_write.h"
#include "files/changes.h"
#include "memory/loaded.h"
#include "memory/quantized_file.h"
#include "memory/tiles.h"
#include "model/unpadded_text.h"
#include "plan/conflicts.h"
#include "step/kernels.h"
#include "step/sampling.h"
#include "trainables/adapter_reader.h"
#include "trainables/trainables.h"
#include "util/progress.h"
#include "util/text.h"

namespace gesso {
namespace {

/// Holds one network at a time, with block swap for any that would take most of the budget.
class Sampler {
 public:
  Sampler(const Config& config, const OpenedModel& opened, const Platform& platform, StrategyTraits traits,
          int64_t budget)
      : config_(config), opened_(opened), platform_(platform), traits_(std::move(traits)), budget_(budget) {}

  Tensor denoise(const SampleJob& job) const {
    const auto texts = encode_prompts(job);
    Network& denoiser = opened_.network(Role::denoiser);
    Placement placement = placement_of(denoiser, platform_.type);
    const std::string& format = traits_.frozen_format.empty() ? config_.memory.quantize : traits_.frozen_format;
    placement.format = format == "auto" ? Format::plain : format_named(format);
    const Loaded loaded(opened_, denoiser, placement);
    Progress progress("Sampling", 0, job.steps);
    return sample_latents(
        opened_.model(), job, [&](const std::string& text) { return texts.at(text); }, platform_.device,
        [&] { progress.advance(); });
  }

  Tensor decode(const Tensor& latents, const SampleJob& job) const {
    Network& decoder = opened_.network(Role::picture_decoder);
    const Loaded loaded(opened_, decoder, placement_of(decoder, type_for_encoders(platform_.type)));
    try {
      return decode_in_tiles(opened_.model(), latents, job.size.width, config_.memory.vae_tile.value_or(0));
    } catch (const std::exception& error) {
      if (!is_out_of_memory(error)) throw;
      return decode_in_tiles(opened_.model(), latents, job.size.width, job.size.width / 4);
    }
  }

 private:
  Placement placement_of(const Network& network, at::ScalarType type) const {
    int64_t bytes = 0;
    for (const auto& weight : network.weights) bytes += frozen_bytes(*weight, type);
    return {.compute = at::device(platform_.device).dtype(type),
            .cache_folder = config_.cache_dir,
            .swapped = bytes > budget_ / 4 * 3 ? all_blocks : 0,
            .channels_last = traits_.channels_last};
  }

  std::map<std::string, TensorMap> encode_prompts(const SampleJob& job) const {
    std::map<std::string, TensorMap> texts{{job.text, {}}};
    if (job.negative) texts.try_emplace(*job.negative);
    for (const TextEncoder* encoder : opened_.model().text_encoders()) {
      const auto loaded =
          load_encoder(opened_, *encoder, placement_of(opened_.network(*encoder), type_for_encoders(platform_.type)));
      for (auto& [text, tensors] : texts) {
        const Tokens tokens = encoder->tokenize(text);
        if (tokens.cut)
          log::warn(concat(encoder->folder(), " reads only the first ", encoder->length(), " tokens of the prompt."));
        tensors.merge(with_rows_filled(*encoder, encode_texts(*encoder, {tokens}, platform_.device)[0]));
      }
    }
    return texts;
  }

  const Config& config_;
  const OpenedModel& opened_;
  const Platform& platform_;
  StrategyTraits traits_;
  int64_t budget_;
};

}  // namespace

void sample_command(const Arguments& arguments, Catalog& catalog) {
  if (ascii_lowercase(arguments.out.extension()) != ".png" || fs::is_directory(arguments.out)) {
    fail("--out is ", arguments.out.string(), ", but should be a file that ends in .png.");
  }
  notice_changed_files();
  const Config config = config_from(arguments, catalog, Need::model);
  const OpenedModel opened = open_model(config);
  Prompt prompt = config.sample.defaults;
  prompt.text = arguments.prompt;
  const auto resolution = config.data.empty() ? std::nullopt : config.data[0].resolution;
  const SampleJob job = settle(prompt, opened.info(), resolution.value_or(opened.info().resolution));
  opened.check_files();

  const Device device(config.train.device);
  const Platform platform = device.platform(device.compute_type(config.train.precision), config.cache_dir);
  const Chosen<Strategy> strategy = usable_strategies(config, platform)[0];
  const auto budget = config.memory.budget ? config.memory.budget : device.usable_bytes();
  device.activate(budget);
  const ActiveKernels kernels = start_kernels(platform, strategy);
  if (!arguments.adapter.empty())
    attach_file(opened, arguments.adapter, adapter_kinds(catalog), arguments.strength, device.get());
  make_folder(fs::absolute(arguments.out).parent_path());

  const at::NoGradGuard no_grad;
  const Sampler sampler(config, opened, platform, strategy.component->traits(platform, strategy.options), *budget);
  const Tensor latents = sampler.denoise(job);
  device.release_unused();
  const Tensor pixels = sampler.decode(latents, job);
  require_intact_mappings();
  write_png(arguments.out, pixels);
  std::cout << arguments.out.string() << '\n';
}

}  // namespace gesso
