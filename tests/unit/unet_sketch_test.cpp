// A sketch of what SDXL asks of the SDK and FLUX does not: convolutions, blocks inside blocks, one class with several
// shapes, skip connections, cross-attention, and gradients that flow on into a text encoder's adapter.

#include <gesso/parts/clip.h>
#include <gesso/parts/embeddings.h>
#include <gesso/runtime/meta_trace.h>
#include <gesso/runtime/op_table.h>
#include <unistd.h>

#include "files/atomic_write.h"
#include "model/lora.h"
#include "support.h"

using namespace gesso;

namespace {

constexpr int64_t text_width = 12;
constexpr int64_t time_width = 8 + 6 * 4 + text_width;

struct Resnet {
  Resnet(const Scope& scope, int64_t in, int64_t out)
      : norm(scope / "norm1", 4, in, 1e-5),
        conv(scope / "conv1", in, out),
        shortcut(scope / "conv_shortcut", in, out, {.size = 1}),
        time(scope / "time_emb_proj", time_width, out) {}

  Tensors operator()(const Tensors& in) const {
    return {shortcut(in[0]) + conv(norm.then_silu(in[0])) + time(in[1]).unsqueeze(-1).unsqueeze(-1)};
  }

  GroupNorm norm;
  Conv2d conv, shortcut;
  Linear time;
};

struct CrossAttention {
  CrossAttention(const Scope& scope, int64_t width)
      : norm(scope / "norm2", width, 1e-5),
        q(scope / "attn2.to_q", width, width, Bias::no),
        k(scope / "attn2.to_k", text_width, width, Bias::no),
        v(scope / "attn2.to_v", text_width, width, Bias::no),
        mlp(scope / "ff.net.0.proj", width, 2 * width) {}

  Tensors operator()(const Tensors& in) const {
    const auto heads = [](const Tensor& x) { return ops::split_heads(x, x.size(-1) / 8); };
    const Tensor x = in[0] + ops::attention(heads(q(norm(in[0]))), heads(k(in[1])), heads(v(in[1])));
    const Tensors halves = mlp(x).chunk(2, -1);
    return {x + ops::run(ops::GatedActivation{.gate = halves[1], .x = halves[0], .activation = ops::Activation::gelu})};
  }

  LayerNorm norm;
  Linear q, k, v, mlp;
};

/// Takes the picture, the time embedding, the text, and any skip connections.
struct Level {
  Level(const Scope& scope, int64_t in, int64_t out)
      : resnet((scope / "resnets.0").block<Resnet>("ResnetBlock2D", in, out)),
        attention((scope / "attentions.0").block<CrossAttention>("BasicTransformerBlock", out)) {}

  Tensors operator()(const Tensors& in) const {
    const Tensor x = resnet({in.size() > 3 ? at::cat({in[0], in[3]}, 1) : in[0], in[1]})[0];
    return {attention({x.flatten(2).mT(), in[2]})[0].mT().reshape(x.sizes())};
  }

  Block resnet, attention;
};

class Sketch final : Networks {
 public:
  explicit Sketch(at::Device device) : device_(device), clip_(make_clip()) {
    const Scope unet = add({.folder = "unet"});
    const Block down = (unet / "down_blocks.0").block<Level>("CrossAttnDownBlock2D", 4, 8);
    const Conv2d shrink(unet / "down_blocks.0.downsamplers.0.conv", 8, 8, {.stride = 2});
    const Block middle = (unet / "mid_block").block<Level>("UNetMidBlock2DCrossAttn", 8, 16);
    const Block up = (unet / "up_blocks.0").block<Level>("CrossAttnUpBlock2D", 24, 8);
    unet_ = [=](const Tensor& x, const Tensor& time, const Tensor& text) {
      const Tensor skip = down({x, time, text})[0];
      const Tensor low = middle({shrink(skip), time, text})[0];
      return up({at::upsample_nearest2d(low, skip.sizes().slice(2)), time, text, skip})[0];
    };

    at::manual_seed(0);
    for (const auto& network : networks_) {
      for (const auto& weight : network->weights) weight->value = random(weight->shape);
      trained_.merge(attach_lora(*network, {.rank = 2, .alpha = 1}, 0, device));
    }
    for (const auto& [name, matrix] : trained_) matrix.detach().copy_(random(matrix.sizes()));
  }

  TensorMap gradients(bool recompute) {
    for (const auto& network : networks_) {
      for (const auto& block : network->blocks) block->recompute = recompute;
    }
    const auto text = clip_(at::arange(14, at::device(device_)).view({2, 7}));
    const Tensor sizes = parts::sinusoids(random({12}), 4).view({2, -1});
    const Tensor time = at::cat({parts::sinusoids(random({2}), 8), sizes, text.pooled}, 1);
    unet_(random({2, 4, 12, 20}), time, text.penultimate).square().mean().backward();
    TensorMap found;
    for (const auto& [name, matrix] : trained_) found[name] = matrix.grad();
    return found;
  }

 private:
  Scope add(NetworkSpec spec) override {
    return Scope(networks_.emplace_back(std::make_shared<Network>(Network{.spec = std::move(spec)})));
  }

  parts::Clip make_clip() {
    const fs::path model = fs::temp_directory_path() / concat("gesso-sketch-", getpid());
    write_file(model / "text_encoder/config.json",
               R"({"hidden_size": 12, "intermediate_size": 20, "num_attention_heads": 3, "num_hidden_layers": 2,
                   "vocab_size": 14, "eos_token_id": 2})");
    parts::Clip clip(ModelFiles(model), "text_encoder", "lora_te1", *this);
    fs::remove_all(model);
    return clip;
  }

  Tensor random(at::IntArrayRef shape) const { return (0.3 * at::randn(shape)).to(device_); }

  at::Device device_;
  std::vector<std::shared_ptr<Network>> networks_;
  parts::Clip clip_;
  std::function<Tensor(const Tensor&, const Tensor&, const Tensor&)> unet_;
  TensorMap trained_;
};

}  // namespace

TEST_CASE("a UNet and its text encoder get the same gradients under every strategy and policy" *
          doctest::test_suite("ops")) {
  const at::Device device = test::device().get();
  const TensorMap expected = Sketch(device).gradients(false);
  CHECK(expected.at("text_encoder.text_model.encoder.layers.0.self_attn.q_proj.lora_down").norm().item<double>() > 0);
  for (const std::string strategy : {"eager", "fused"}) {
    const ActiveKernels active(test::kernels_of(strategy));
    for (const bool recompute : {false, true}) {
      for (const auto& entry : Sketch(device).gradients(recompute)) {
        CHECK_MESSAGE(test::relative_error(entry.second, expected.at(entry.first)) < 1e-4, entry.first, " under ",
                      strategy, ", recompute ", recompute);
      }
    }
  }
}

TEST_CASE("a UNet and its text encoder train on meta tensors, where recomputation trades memory for work") {
  const auto trace = [](bool recompute) {
    const MetaTrace counted;
    Sketch(at::kMeta).gradients(recompute);
    return std::pair(counted.peak_bytes(), counted.flops());
  };
  CHECK(trace(true).first < trace(false).first);
  CHECK(trace(true).second > trace(false).second);
}
