#include <gesso/log.h>

#include <iostream>

#include "cli/commands.h"
#include "cli/file_and_strength.h"
#include "config/components.h"
#include "data/pixels.h"
#include "files/atomic_write.h"
#include "files/changes.h"
#include "run/sampler.h"
#include "trainables/adapter_reader.h"
#include "trainables/embedding_files.h"
#include "trainables/trainables.h"
#include "util/text.h"

namespace gesso {
namespace {

std::optional<SideChoice> side_choice(const Arguments& arguments, const Config& config) {
  if (arguments.side_network.empty()) return std::nullopt;
  return SideChoice{.path = arguments.side_network,
                    .scale = arguments.adapters.empty() ? arguments.strength.value_or(1) : 1,
                    .family = config.family.name};
}

/// Returns their names, for the PNG.
Json attach_files(const Arguments& arguments, const OpenedModel& opened, const SampleJob& job, Catalog& catalog,
                  at::Device device) {
  Json used = Json::object();
  for (const std::string& text : arguments.adapters) {
    const auto [file, own] = file_and_strength(text, "--adapter");
    const double strength = own.value_or(arguments.strength.value_or(1));
    attach_file(opened, file, adapter_kinds(catalog), {device, strength});
    used["adapters"].push_back({{"name", public_name(file)}, {"strength", strength}});
  }
  for (const std::string& file : arguments.embeddings) {
    const std::string word = attach_embedding(opened, file, device);
    if (ascii_lowercase(concat(job.text, "\n", job.negative.value_or(""))).find(ascii_lowercase(word)) ==
        std::string::npos)
      log::warn(concat(file, " teaches the word ", word, ", which the prompt does not have."));
    used["embeddings"].push_back({{"name", public_name(file)}});
  }
  return used;
}

Tensor draw(const Sampler& sampler, const OpenedModel& opened, const SampleJob& job) {
  EncodedPrompts encoded;
  sampler.encode(opened, {job}, encoded);
  const Tensor latents = [&] {
    const auto denoiser = sampler.load_denoiser(opened);
    Progress progress("Sampling", 0, job.steps);
    return sampler.denoise(opened, job, encoded, progress);
  }();
  const Loaded decoder = sampler.load_decoder(opened);
  return sampler.decode(opened, latents, job);
}

}  // namespace

void sample_command(const Arguments& arguments, Catalog& catalog) {
  require_png_name(arguments.out);
  if (arguments.strength && arguments.adapters.empty() && arguments.side_network.empty())
    fail("--strength requires --adapter or --controlnet. See `gesso sample --help`.");
  notice_changed_files();
  const Config config = config_from(arguments, catalog, Need::model);
  const std::optional<SideChoice> side = side_choice(arguments, config);
  const OpenedModel opened = open_for_sampling(config, side);
  Prompt prompt = config.sample.defaults;
  prompt.text = arguments.prompt;
  const auto resolution =
      (config.data.empty() ? Dataset() : config.data[0]).largest_resolution(opened.info().resolution);
  const SampleJob job = settle(prompt, opened, resolution);
  opened.check_files();

  const Sampler sampler(config);
  Json metadata = sample_metadata(job, opened.info(), config.model);
  metadata.update(attach_files(arguments, opened, job, catalog, sampler.device().get()));
  if (side) metadata["controlnets"].push_back({{"name", public_name(side->path)}, {"strength", side->scale}});
  make_folder(fs::absolute(arguments.out).parent_path());

  const Tensor pixels = draw(sampler, opened, job);
  require_intact_mappings();
  write_png(arguments.out, pixels, metadata);
  std::cout << arguments.out.string() << '\n';
}

}  // namespace gesso
