// Uses every type of SDK 1.0, and calls every function that its headers only declare. It is built, and never run.

#include <gesso/api.h>
#include <gesso/autograd.h>
#include <gesso/block.h>
#include <gesso/component.h>
#include <gesso/error.h>
#include <gesso/family.h>
#include <gesso/kernel.h>
#include <gesso/layers.h>
#include <gesso/log.h>
#include <gesso/model.h>
#include <gesso/model_files.h>
#include <gesso/ops.h>
#include <gesso/optimizer.h>
#include <gesso/options.h>
#include <gesso/parts/autoencoder.h>
#include <gesso/parts/ddpm.h>
#include <gesso/parts/embeddings.h>
#include <gesso/parts/flow.h>
#include <gesso/parts/guidance.h>
#include <gesso/parts/layout.h>
#include <gesso/parts/miniature.h>
#include <gesso/parts/single_file.h>
#include <gesso/parts/text_encoders.h>
#include <gesso/plugin.h>
#include <gesso/scheduler.h>
#include <gesso/scope.h>
#include <gesso/strategy.h>
#include <gesso/tensor.h>
#include <gesso/tokenizer.h>
#include <gesso/weight.h>

namespace gesso::abi {

/// Each gets an exported function, through which abidiff reaches it.
template <class Type>
GESSO_API void type(Type*) {}

template <class... Types>
void types() {
  (type<Types>(nullptr), ...);
}

/// A symbol's name lacks its function's result, so this one's name holds them.
template <int line, class... Results>
GESSO_API void results(Results&&...) {}

static_assert(shard_alignment == 256);
static_assert(ops::Linear::name == "linear" && ops::Convolution::name == "convolution" &&
              ops::Attention::name == "attention" && ops::LayerNorm::name == "layer_norm" &&
              ops::RmsNorm::name == "rms_norm" && ops::GroupNorm::name == "group_norm" &&
              ops::NormModulate::name == "norm_modulate" && ops::NormRope::name == "norm_rope" &&
              ops::Activate::name == "activate" && ops::Concat::name == "concat" &&
              ops::GatedActivation::name == "gated_activation" && ops::GatedResidual::name == "gated_residual");

struct Body {
  explicit Body(const Scope&) {}
  Tensors operator()(const Tensors& inputs) const { return inputs; }
};

template <class... Ops>
void operations(Trial& trial) {
  types<Ops...>();
  (results<__LINE__>(Ops::example(trial), ops::run(Ops::example(trial)), Ops().plain(), Ops().signature()), ...);
}

void core(const std::string& text, int64_t n, double real, const Tensor& x, const Shape& shape, const Scope& scope,
          const ConfigFile& config, const StoredTensors& stored, const Weight& weight, const Block& block,
          const Tokenizer& tokenizer, const Error& error, Trial& trial) {
  types<Extensible, Component, Family, TextEncoder, Model, Optimizer, Scheduler, Strategy, PassRunner>();
  types<Networks, ModelFiles, Registry, Trial, Error, Repeat>();
  types<Block, ConfigFile, Scope, Tokenizer, Weight>();
  types<Linear, Linear::Part, Linears, Conv2d, LayerNorm, RmsNorm, GroupNorm, Embedding, Bias, Window>();
  types<Backward, Remake, Forward, Exclusion, Kernel, ModelInfo, Posterior, NoiseLevel, SampleRequest, StoredTensors>();
  types<OptimizerTraits, Parameter, Update, Option, OptionType, Options, Schedule, Platform, StrategyTraits, Tokens>();
  types<Role, Original, Original::Form, NetworkSpec, ops::Lora, ops::Activation>();
  types<BlockBody, Conditioning, PassRunner::Pass, Shape, TensorMap, Tensors, TextFiles, Tokenizer::Folder, Value>();
  operations<ops::Linear, ops::Convolution, ops::Attention, ops::LayerNorm, ops::RmsNorm, ops::GroupNorm,
             ops::NormModulate, ops::NormRope, ops::Activate, ops::Concat, ops::GatedActivation, ops::GatedResidual>(
      trial);

  log::info(text);
  log::warn(text);
  results<__LINE__>(with_backward({}, {}), block({}), first_line(error), ends_the_device(error),
                    ops::run_kernel(text, &x));
  results<__LINE__>(weight.get(), weight.eight_bit(), weight.shape(), weight.type(), weight.trainable());
  results<__LINE__>(scope / text, scope / n, scope.weight(text, shape), scope.buffer(text, shape),
                    scope.block<Body>(text));
  results<__LINE__>(Linear(scope, n, n)(x), Linear(scope, n, {{text, n}}).parts(x), Linears(scope, n, {})(x),
                    Conv2d(scope, n, n)(x), LayerNorm(scope, n, real)(x), RmsNorm(scope, n, real)(x),
                    GroupNorm(scope, n, n, real)(x), GroupNorm(scope, n, n, real).then_silu(x),
                    Embedding(scope, n, n)(x));
  results<__LINE__>(Tokenizer::clip({}), Tokenizer::t5({}), Tokenizer::byte_level({}), tokenizer.lowercasing(),
                    tokenizer(text, n), tokenizer.pad());
  results<__LINE__>(stored.has(text), stored.has_under(text), stored.count(text), stored.size(text), stored.under(text),
                    stored.without({}));
  results<__LINE__>(ConfigFile(std::filesystem::path()), ConfigFile(text, text), config.has(text),
                    config.flag(text, true), config.number(text), config.integer(text), config.size(text),
                    config.sizes(text), config.text(text), config.texts(text), config.integer_rows(text),
                    config.section(text));
  config.require(text, n, n, text);
  config.reject(text, text);
}

void shared_parts(const std::string& text, int64_t n, double real, const Tensor& x, const Scope& scope,
                  const ConfigFile& config, ModelFiles& files, const Options& options, Networks& networks,
                  const SampleRequest& request) {
  using namespace parts;
  types<Autoencoder, VaePart, Ddpm, Denoiser, Layout, Layout::Rule, Miniature, PartSource, ClipPart, T5Part,
        LanguageModelPart>();

  const Autoencoder vae({}, files, options, networks);
  results<__LINE__>(vae.channels(), vae.reduction(), vae.latent_shape(request), vae.encode(x), vae.decode(x),
                    fold_patches(x), unfold_patches(x));
  const Ddpm ddpm(config);
  results<__LINE__>(ddpm.predicts_v(), ddpm.zero_terminal_snr(), ddpm.level(real), ddpm.samplers(),
                    ddpm.sample(x, request, {}));
  results<__LINE__>(flow_level(real), flow_shift(config), flow_euler(x, real, real, request, {}));
  results<__LINE__>(sinusoids(x, n), embedder(scope, n, n), rotation_table({}, {}, real),
                    Layout(std::vector<Layout::Rule>())(text));
  Miniature miniature(text);
  results<__LINE__>(miniature.add(text, text), miniature.add_vae(n), miniature.add_clip(text, n),
                    miniature.add_t5(text, n), miniature.add_language_model(text, n, n), miniature.files());
  results<__LINE__>(part_option(text, text), has_part({}, files, options), locate_part({}, files, options, {}),
                    denoiser_tensors({}), json_object({}), json_list(Shape()), json_list(std::vector<std::string>()),
                    pipeline_class(files));
  results<__LINE__>(clip_encoder({}, files, options, networks), t5_source(text),
                    t5_encoder({}, files, options, networks), language_model_encoder({}, files, options, networks),
                    token_count(options, n, n));
}

}  // namespace gesso::abi
