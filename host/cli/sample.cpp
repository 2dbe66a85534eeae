#include <gesso/log.h>

#include <iostream>

#include "adapters/adapter_files.h"
#include "cli/commands.h"
#include "data/encoded.h"
#include "data/pixels.h"
#include "files/atomic_write.h"
#include "report/progress.h"
#include "train/kernels.h"
#include "util/text.h"

namespace gesso {
namespace {

/// The prompt and the negative prompt, with one encoder loaded at a time.
std::map<std::string, TensorMap> encode_prompts(const Pipeline& pipeline, const SampleJob& job,
                                                at::TensorOptions compute) {
  std::map<std::string, TensorMap> texts{{job.text, {}}};
  if (job.negative) texts.try_emplace(*job.negative);
  for (const TextEncoder* encoder : pipeline.model().text_encoders()) {
    const Loaded loaded = pipeline.load(pipeline.network(*encoder), compute);
    for (auto& [text, tensors] : texts) {
      const Tokens tokens = encoder->tokenize(text);
      if (tokens.cut)
        log::warn(concat(encoder->folder(), " reads only the first ", encoder->length(), " tokens of the prompt."));
      tensors.merge(encode_tokens(*encoder, tokens, compute.device()));
    }
  }
  return texts;
}

Tensor denoise(const Pipeline& pipeline, const SampleJob& job, at::TensorOptions compute) {
  const auto texts = encode_prompts(pipeline, job, compute.dtype(type_for_encoders(compute.dtype().toScalarType())));
  const Loaded denoiser = pipeline.load(pipeline.network(Role::denoiser), compute);
  Progress progress("Sampling", 0, job.steps);
  return sample_latents(
      pipeline.model(), job, [&](const std::string& text) { return texts.at(text); }, compute.device(),
      [&] { progress.advance(); });
}

}  // namespace

void sample_command(const Arguments& arguments, Catalog& catalog) {
  if (ascii_lowercase(arguments.out.extension()) != ".png" || fs::is_directory(arguments.out)) {
    fail("--out is ", arguments.out.string(), ", but should be a file that ends in .png.");
  }
  const Config config = config_from(arguments, catalog, Need::model);
  const Pipeline pipeline(config);
  Prompt prompt = config.sample.defaults;
  prompt.text = arguments.prompt;
  const auto resolution = config.data.empty() ? std::nullopt : config.data[0].resolution;
  const SampleJob job = settle(prompt, pipeline.info(), resolution.value_or(pipeline.info().resolution));
  pipeline.check_files();

  const Device device(config.train.device);
  const at::ScalarType type = device.compute_type(config.train.precision);
  const at::TensorOptions compute = at::device(device.get()).dtype(type);
  const ActiveKernels kernels = start_device(device, type, config.strategy);
  if (!arguments.adapter.empty()) attach_file(pipeline, arguments.adapter, arguments.strength, device.get());
  make_folder(fs::absolute(arguments.out).parent_path());

  const at::NoGradGuard no_grad;
  const Tensor latents = denoise(pipeline, job, compute);
  device.release_unused();
  const Loaded decoder = pipeline.load(pipeline.network(Role::picture_decoder), compute.dtype(type_for_encoders(type)));
  write_png(arguments.out, pipeline.model().decode(latents));
  std::cout << arguments.out.string() << '\n';
}

}  // namespace gesso
