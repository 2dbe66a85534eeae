#pragma once

// A component of each kind, which between them use every layer, op and interface of SDK 1.0's core.

#include <gesso/autograd.h>
#include <gesso/family.h>
#include <gesso/layers.h>
#include <gesso/log.h>
#include <gesso/ops.h>
#include <gesso/optimizer.h>
#include <gesso/scheduler.h>
#include <gesso/strategy.h>

namespace toy {

using namespace gesso;

/// An op of the plugin's own.
struct Square {
  static constexpr std::string_view name = "toy.square";
  Tensor plain() const { return x * x; }
  Shape signature() const { return x.sizes().vec(); }
  static Square example(Trial& trial) { return {trial.input({trial.between(1, 5), 3})}; }
  Tensor x;
};

struct Mixer {
  Mixer(const Scope& scope, int64_t width)
      : modulation(scope / "modulation", width, {{"shift", width}, {"scale", width}, {"gate", width}}),
        qkv(scope, width, {{"q", width}, {"k", width}, {"v", width}}),
        q_norm(scope.weight("q_norm.weight", {width / 2})),
        k_norm(scope / "k_norm", width / 2, 1e-6),
        norm(scope / "norm", width, 1e-5),
        out(scope / "out", 2 * width, width, Bias::no) {}

  Tensors operator()(const Tensors& inputs) const {
    const auto [x, vec, rotation] = unpack<3>(inputs);
    const auto [shift, scale, gate] = unpack<3>(modulation.parts(vec));
    const auto [q, k, v] = unpack<3>(qkv(ops::norm_modulate(x, shift, scale)));
    const Tensor attended = ops::attention(ops::norm_rope(ops::split_heads(q, 2), q_norm, rotation),
                                           k_norm(ops::split_heads(k, 2)), ops::split_heads(v, 2));
    const Tensor gated = ops::run(ops::GatedActivation{.gate = norm(x), .x = ops::run(Square{at::tanh(v)})});
    return {ops::gated_residual(x, gate, out(ops::cat({attended, ops::activate(gated, ops::Activation::gelu)}, -1)))};
  }

  Linear modulation;
  Linears qkv;
  Weight q_norm;
  RmsNorm k_norm;
  LayerNorm norm;
  Linear out;
};

class Words final : public TextEncoder {
 public:
  Words(ModelFiles& files, const Scope& scope, int64_t width)
      : tokenizer_(Tokenizer::t5(files.tokenizer("tokenizer", {})).lowercasing()), table_(scope / "table", 8, width) {}

  std::string folder() const override { return "text_encoder"; }
  bool trainable() const override { return false; }
  int64_t length() const override { return 6; }
  Tokens tokenize(const std::string& text) const override { return tokenizer_(text, length()); }
  TensorMap encode(const Tensor& ids) const override { return {{"words", table_(ids).mean(1)}}; }

 private:
  Tokenizer tokenizer_;
  Embedding table_;
};

template <class Body>
class ToyModel final : public Model {
 public:
  ToyModel(ModelFiles& files, Networks& networks, const Scope& denoiser, int64_t width)
      : words_(files, networks.add({.role = Role::text_encoder, .folder = "text_encoder"}), width),
        down_(networks.add({.role = Role::picture_encoder, .folder = "down"}), 3, 4, {2, 2, 0}),
        up_(networks.add({.role = Role::picture_decoder, .folder = "up"}), 4, 12),
        norm_(denoiser / "norm", 2, 4, 1e-6),
        in_(denoiser / "in", 4, width),
        out_(denoiser / "out", width, 4),
        speeds_(denoiser.buffer("speeds", {width / 4})) {
    for (int64_t i = 0; i < 3; ++i) blocks_.push_back((denoiser / "blocks" / i).block<Body>("Mixer", width));
  }

  ModelInfo info() const override { return {.name = "Toy", .size_multiple = 2, .samplers = {"euler"}}; }
  std::vector<const TextEncoder*> text_encoders() const override { return {&words_}; }

  Posterior encode(const Tensor& pixels) const override {
    const Tensor mean = down_(pixels).to(at::kFloat);
    return {.mean = mean, .deviation = at::zeros_like(mean)};
  }

  Tensor decode(const Tensor& latents) const override {
    return up_(latents).unflatten(1, {3, 2, 2}).permute({0, 1, 4, 2, 5, 3}).flatten(4).flatten(2, 3).to(at::kFloat);
  }

  NoiseLevel noise_level(double position) const override { return {position, 1 - position, position, -1, 1}; }
  double shift(int64_t /*width*/, int64_t /*height*/) const override { return 1; }

  Tensor predict(const Tensor& noisy, const Tensor& time, const Conditioning& given) const override {
    const Tensor& words = given.at("words");
    Tensor x = in_(norm_.then_silu(noisy.to(words.dtype())).flatten(2).mT());
    const Tensor angles = at::arange(x.size(1), noisy.options()).unsqueeze(1) * speeds_.get().to(at::kFloat).round();
    const Tensor rotation = at::stack({angles.cos(), angles.sin()}, -1).flatten(1);
    for (const Block& block : blocks_) x = block({x, words + time.unsqueeze(1), rotation})[0];
    return out_(x).mT().reshape(noisy.sizes()).to(at::kFloat);
  }

  Tensor sample(const SampleRequest& request) const override {
    Tensor x = request.noise({1, 4, request.height / 2, request.width / 2});
    for (int64_t left = request.steps; left > 0; --left, request.step_done())
      x = x - predict(x, x.new_ones({1}) * left / request.steps, request.prompt) / request.steps;
    return x;
  }

 private:
  Words words_;
  Conv2d down_, up_;
  GroupNorm norm_;
  Linear in_, out_;
  Weight speeds_;
  std::vector<Block> blocks_;
};

template <class Body>
class ToyFamily : public Family {
 public:
  std::string summary() const override { return "A toy"; }
  std::vector<std::string> wrap_classes() const override { return {"Mixer"}; }
  std::vector<Exclusion> exclusions() const override { return {}; }
  bool recognises(const ModelFiles& files) const override { return files.has("toy.json"); }

  std::unique_ptr<Model> open(ModelFiles& files, const Options& /*options*/, Networks& networks) const override {
    const NetworkSpec spec{.folder = "denoiser", .adapter_prefix = "lora_toy", .original = [](const std::string& name) {
                             return Original{.name = "model." + name};
                           }};
    log::info("Opening a toy");
    return std::make_unique<ToyModel<Body>>(files, networks, networks.add(spec),
                                            files.config("toy.json").size("width"));
  }

  TextFiles miniature() const override {
    return {{"toy.json", R"({"width": 16})"}, {"tokenizer/tokenizer.json", R"({"normalizer": null, "model": {"vocab":
               [["<pad>", 0], ["</s>", 0], ["<unk>", 0], ["a", -1], ["o", -1], ["t", -1]]}})"}};
  }
};

class Momentum : public Optimizer {
 public:
  std::string summary() const override { return "SGD with momentum"; }
  std::vector<Option> options() const override { return {{"momentum", OptionType::number, 0.9, "Its share", 0, 1}}; }

  OptimizerTraits traits(const Options& /*options*/) const override {
    return {.default_rate = 1e-2, .takes_shards = true};
  }

  TensorMap initial_state(const Tensor& value, const Options& /*options*/) const override {
    return {{"velocity", at::zeros_like(value)}};
  }

  void step(const Update& update, const Options& options) const override {
    update.numbers["steps"] = static_cast<double>(update.number);
    for (const Parameter& one : update.parameters)
      one.value.sub_(one.state.at("velocity").mul_(options.get<double>("momentum")).add_(one.gradient), one.rate);
  }
};

class Ramp final : public Scheduler {
 public:
  std::string summary() const override { return "Warm-up, and then the peak"; }

  double rate(const Schedule& at, const Options& /*options*/) const override {
    return at.done < at.warmup ? at.peak * static_cast<double>(at.done) / static_cast<double>(at.warmup) : at.peak;
  }
};

class Direct final : public PassRunner {
 public:
  Tensor run(const Pass& pass, const TensorMap& inputs, bool /*frequent*/) override { return pass(inputs); }
};

class Handmade final : public Strategy {
 public:
  std::string summary() const override { return "Kernels with backward passes of their own"; }
  int priority() const override { return -1; }

  std::unique_ptr<PassRunner> pass_runner(const Platform& /*platform*/, const Options& /*options*/) const override {
    return std::make_unique<Direct>();
  }

  std::vector<Kernel> kernels(const Platform& /*platform*/, const Options& /*options*/) const override {
    const auto square = [](const Square& op) {
      return with_backward({op.x}, [&] {
        return Forward{.outputs = {op.plain()},
                       .saved = {op.x},
                       .backward = [](const Backward& pass) { return Tensors{2 * pass.saved[0] * pass.gradients[0]}; },
                       .remake = {{op.x}, [](const Tensors& sources) { return sources[0] * sources[0]; }}};
      })[0];
    };
    return {make_kernel<Square>("handmade", square),
            copied<ops::Linear>(),
            copied<ops::Convolution>(),
            copied<ops::Attention>(),
            copied<ops::LayerNorm>(),
            copied<ops::RmsNorm>(),
            copied<ops::GroupNorm>(),
            copied<ops::NormModulate>(),
            copied<ops::NormRope>(),
            copied<ops::Activate>(),
            copied<ops::GatedActivation>(),
            copied<ops::GatedResidual>(),
            copied<ops::Concat>()};
  }

 private:
  /// It copies the arguments by their layout in 1.0, and hands them back to the host.
  template <class Op>
  static Kernel copied() {
    return make_kernel<Op>("copied", [](const Op& op) { return Op(op).plain(); });
  }
};

}  // namespace toy
