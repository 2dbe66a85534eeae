#include <gesso/log.h>

#include <charconv>
#include <iostream>

#include "cache/encode_one.h"
#include "cli/commands.h"
#include "config/components.h"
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
#include "trainables/embedding_files.h"
#include "trainables/trainables.h"
#include "util/progress.h"
#include "util/text.h"

namespace gesso {
namespace {

/// One sample's texts and images, in place of a cache.
struct EncodedPrompt final : PromptSource {
  TensorMap text(const Text& text) const override { return texts.at(text.words); }
  TensorMap input(const InputImage& input) const override { return images.at(input.key()); }

  std::map<std::string, TensorMap> texts, images;
};

/// Holds one network at a time, with block swap for any that would take most of the budget.
class Sampler {
 public:
  Sampler(const Config& config, const OpenedModel& opened, const Platform& platform, StrategyTraits traits,
          int64_t budget)
      : config_(config), opened_(opened), platform_(platform), traits_(std::move(traits)), budget_(budget) {}

  Tensor denoise(const SampleJob& job) const {
    EncodedPrompt encoded;
    encoded.images = encode_images(job);
    encoded.texts = encode_prompts(job);
    Network& denoiser = opened_.network(Role::denoiser);
    Placement placement = placement_of(denoiser, platform_.type);
    const std::string& format = traits_.frozen_format.empty() ? config_.memory.quantize : traits_.frozen_format;
    placement.format = format == "auto" ? Format::plain : format_named(format);
    const Loaded loaded(opened_, denoiser, placement);
    std::optional<Loaded> side;
    if (Network* network = opened_.side_network())
      side.emplace(opened_, *network, placement_of(*network, platform_.type));
    Progress progress("Sampling", 0, job.steps);
    return sample_latents(opened_.model(), job, encoded, platform_.device, [&] { progress.advance(); });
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
  /// Such networks are held together.
  static bool denoises(const Network& network) {
    return network.spec.role == Role::denoiser || network.spec.role == Role::side_network;
  }

  Placement placement_of(const Network& network, at::ScalarType type) const {
    int64_t bytes = 0;
    for (const auto& other : opened_.networks()) {
      if (other.get() != &network && !(denoises(*other) && denoises(network))) continue;
      for (const auto& weight : other->weights) bytes += frozen_bytes(*weight, type);
    }
    return {.compute = at::device(platform_.device).dtype(type),
            .cache_folder = config_.cache_dir,
            .swapped = bytes > budget_ / 4 * 3 ? all_blocks : 0,
            .channels_last = traits_.channels_last};
  }

  std::map<std::string, TensorMap> encode_images(const SampleJob& job) const {
    std::map<std::string, TensorMap> images;
    if (job.images.empty()) return images;
    Network& encoder = opened_.network(Role::picture_encoder);
    const Loaded loaded(opened_, encoder, placement_of(encoder, type_for_encoders(platform_.type)));
    for (const InputImage& image : job.images) {
      images[image.key()] = encode_input(opened_.model(), image, read_pixels(image), platform_.device,
                                         config_.memory.vae_tile.value_or(0));
    }
    return images;
  }

  std::map<std::string, TensorMap> encode_prompts(const SampleJob& job) const {
    std::map<std::string, TensorMap> texts{{job.text, {}}};
    if (job.negative) texts.try_emplace(*job.negative);
    for (const TextEncoder* encoder : opened_.model().text_encoders()) {
      const auto loaded =
          load_encoder(opened_, *encoder, placement_of(opened_.network(*encoder), type_for_encoders(platform_.type)));
      for (auto& [words, tensors] : texts) {
        const Text text{words, job.images};
        const Tokens tokens = tokenize_text(*encoder, text);
        if (tokens.cut)
          log::warn(concat(encoder->folder(), " reads only the first ", encoder->length(), " tokens of the prompt."));
        tensors.merge(with_rows_filled(*encoder, encode_text(*encoder, text, tokens, platform_.device)));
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

/// FILE or FILE:STRENGTH. A file that has the whole text as its name comes first.
std::pair<fs::path, std::optional<double>> file_and_strength(const std::string& text) {
  const size_t colon = text.rfind(':');
  if (std::error_code absent; colon == std::string::npos || fs::exists(text, absent)) return {text, {}};
  double strength = 0;
  const char* end = std::to_address(text.end());
  if (const auto read = std::from_chars(&text[colon + 1], end, strength); read.ec != std::errc() || read.ptr != end)
    return {text, {}};
  if (!std::isfinite(strength)) fail("--adapter ", text, " has a strength that is not a finite number. Change it.");
  return {text.substr(0, colon), strength};
}

std::optional<SideChoice> side_choice(const Arguments& arguments, const Config& config) {
  if (arguments.side_network.empty()) return std::nullopt;
  return SideChoice{.path = arguments.side_network,
                    .scale = arguments.adapters.empty() ? arguments.strength.value_or(1) : 1,
                    .family = config.family.name};
}

void attach_files(const Arguments& arguments, const OpenedModel& opened, const SampleJob& job, Catalog& catalog,
                  at::Device device) {
  for (const std::string& text : arguments.adapters) {
    const auto [file, strength] = file_and_strength(text);
    attach_file(opened, file, adapter_kinds(catalog), {device, strength.value_or(arguments.strength.value_or(1))});
  }
  for (const std::string& file : arguments.embeddings) {
    const std::string word = attach_embedding(opened, file, device);
    if (ascii_lowercase(concat(job.text, "\n", job.negative.value_or(""))).find(ascii_lowercase(word)) ==
        std::string::npos)
      log::warn(concat(file, " teaches the word ", word, ", which the prompt does not have."));
  }
}

}  // namespace

void sample_command(const Arguments& arguments, Catalog& catalog) {
  if (ascii_lowercase(arguments.out.extension()) != ".png" || fs::is_directory(arguments.out)) {
    fail("--out is ", arguments.out.string(), ", but should be a file that ends in .png.");
  }
  if (arguments.strength && arguments.adapters.empty() && arguments.side_network.empty())
    fail("--strength requires --adapter or --controlnet. See `gesso sample --help`.");
  notice_changed_files();
  const Config config = config_from(arguments, catalog, Need::model);
  const OpenedModel opened = open_for_sampling(config, side_choice(arguments, config));
  Prompt prompt = config.sample.defaults;
  prompt.text = arguments.prompt;
  const auto resolution =
      (config.data.empty() ? Dataset() : config.data[0]).largest_resolution(opened.info().resolution);
  const SampleJob job = settle(prompt, opened, resolution);
  opened.check_files();

  const Device device(config.train.device);
  const Platform platform = device.platform(device.compute_type(config.train.precision), config.cache_dir);
  const Chosen<Strategy> strategy = usable_strategies(config, platform)[0];
  const auto budget = config.memory.budget ? config.memory.budget : device.usable_bytes();
  device.activate(budget);
  const ActiveKernels kernels = start_kernels(platform, strategy);
  attach_files(arguments, opened, job, catalog, device.get());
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
