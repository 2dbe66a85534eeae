#include "attention_backends.h"

#include <ATen/ceil_div.h>
#include <gesso/fast_path.h>

namespace fused {

using namespace gesso;

namespace {

template <class Tuple>
Tensors first_three(const Tuple& results) {
  return {std::get<0>(results), std::get<1>(results), std::get<2>(results)};
}

bool usual(const Heads& h) { return (!h.causal || h.q.size(2) == h.k.size(2)) && h.v.size(3) == h.q.size(3); }
bool unmasked(const Heads& h) { return usual(h) && !h.mask.defined(); }
bool aligned(const Heads& h) { return usual(h) && h.q.size(3) % 8 == 0; }
/// Flash takes no mask, and cuDNN has a fault that gives NaN with one.
bool half_up_to(const Heads& h, int64_t width) {
  return aligned(h) && unmasked(h) && h.q.element_size() == 2 && h.q.size(3) <= width;
}

/// The mask as numbers to add, for every image and head, in rows that start on whole packs. Undefined if there is none.
Tensor bias_of(const Heads& h) {
  constexpr int64_t pack = 16;
  if (!h.mask.defined()) return {};
  const Shape shape{h.q.size(0), h.q.size(1), h.q.size(2), h.k.size(2)};
  Shape own = h.mask.sizes().vec();
  own.back() = at::round_up(shape[3], pack);
  if (h.mask.sizes() == own && h.mask.is_contiguous() && h.mask.storage_offset() % pack == 0 &&
      h.mask.scalar_type() == h.q.scalar_type())
    return h.mask.expand(shape);
  const Tensor bias = h.q.new_zeros(own).narrow(-1, 0, shape[3]);
  h.mask.scalar_type() == at::kBool ? bias.masked_fill_(h.mask.logical_not(), -INFINITY) : bias.copy_(h.mask);
  return bias.expand(shape);
}

std::optional<Tensor> optional_bias(const Heads& h) {
  return h.mask.defined() ? std::optional(bias_of(h)) : std::nullopt;
}

const AttentionBackend cudnn{
    "cuDNN", [](const Heads& h) { return half_up_to(h, 128); },
    [](const Heads& h) {
      const auto r = at::_scaled_dot_product_cudnn_attention(h.q, h.k, h.v, {}, true, 0, h.causal, false, h.scale);
      return Tensors{std::get<0>(r), std::get<1>(r), std::get<2>(r), std::get<3>(r), std::get<6>(r), std::get<7>(r)};
    },
    [](const Heads& h, const Tensors& f, const Tensor& gradient) {
      return first_three(at::_scaled_dot_product_cudnn_attention_backward(gradient, h.q, h.k, h.v, f[0], f[1], f[4],
                                                                          f[5], {}, f[2], f[3], h.q.size(2),
                                                                          h.k.size(2), 0, h.causal, h.scale));
    }};

const AttentionBackend flash{
    "flash", [](const Heads& h) { return half_up_to(h, 256); },
    [](const Heads& h) {
      const auto r = at::_scaled_dot_product_flash_attention(h.q, h.k, h.v, 0.0, h.causal, false, h.scale);
      return Tensors{std::get<0>(r), std::get<1>(r), std::get<2>(r), std::get<3>(r), std::get<6>(r), std::get<7>(r)};
    },
    [](const Heads& h, const Tensors& f, const Tensor& gradient) {
      return first_three(at::_scaled_dot_product_flash_attention_backward(
          gradient, h.q, h.k, h.v, f[0], f[1], f[2], f[3], h.q.size(2), h.k.size(2), 0, h.causal, f[4], f[5], h.scale));
    }};

const AttentionBackend memory_efficient{
    "memory-efficient", aligned,
    [](const Heads& h) {
      const auto r =
          at::_scaled_dot_product_efficient_attention(h.q, h.k, h.v, optional_bias(h), true, 0, h.causal, h.scale);
      return Tensors{std::get<0>(r), std::get<1>(r), std::get<2>(r), std::get<3>(r)};
    },
    [](const Heads& h, const Tensors& f, const Tensor& gradient) {
      return first_three(
          at::_scaled_dot_product_efficient_attention_backward(gradient, h.q, h.k, h.v, bias_of(h), f[0], f[1], f[2],
                                                               f[3], 0, {true, true, true, false}, h.causal, h.scale));
    }};

/// With no mask, or one for the keys alone.
bool masks_only_keys(const Heads& h) { return unmasked(h) || (usual(h) && is_for_keys(h.mask)); }

const AttentionBackend cpu_flash{"flash", masks_only_keys,
                                 [](const Heads& h) {
                                   const auto r = at::_scaled_dot_product_flash_attention_for_cpu(
                                       h.q, h.k, h.v, 0, h.causal, optional_bias(h), h.scale);
                                   return Tensors{std::get<0>(r), std::get<1>(r)};
                                 },
                                 [](const Heads& h, const Tensors& f, const Tensor& gradient) {
                                   return first_three(at::_scaled_dot_product_flash_attention_for_cpu_backward(
                                       gradient, h.q, h.k, h.v, f[0], f[1], 0, h.causal, optional_bias(h), h.scale));
                                 }};

/// Plain attention in fp32, for so few queries at a time that their scores take little memory.
class Chunks {
 public:
  explicit Chunks(const Heads& heads)
      : heads_(heads),
        k_(wide(heads.k)),
        v_(wide(heads.v)),
        scale_(heads.scale.value_or(1 / std::sqrt(static_cast<double>(heads.q.size(3))))),
        length_(std::max<int64_t>(1, most_scores / (k_.numel() / k_.size(3)))) {}

  Tensors forward() const {
    const Tensor& q = heads_.q;
    const Tensor output = q.new_empty({q.size(0), q.size(2), q.size(1), v_.size(3)}).transpose(1, 2);
    for (int64_t start = 0; start < q.size(2); start += length_) part(output, start).copy_(weights(start).matmul(v_));
    return {output};
  }

  Tensors backward(const Tensor& gradient) const {
    const Tensor dq = at::empty_like(heads_.q);
    const Tensor dk = at::zeros_like(k_);
    const Tensor dv = at::zeros_like(v_);
    for (int64_t start = 0; start < dq.size(2); start += length_) {
      const Tensor attended = weights(start);
      const Tensor own = wide(part(gradient, start));
      dv.add_(attended.mT().matmul(own));
      const Tensor scores = at::_softmax_backward_data(own.matmul(v_.mT()), attended, 3, at::kFloat);
      part(dq, start).copy_(scores.matmul(k_).mul_(scale_));
      dk.add_(scores.mT().matmul(wide(part(heads_.q, start))), scale_);
    }
    return {dq, dk.to(dq.scalar_type()), dv.to(dq.scalar_type())};
  }

 private:
  static constexpr int64_t most_scores = 1 << 22;

  static Tensor wide(const Tensor& x) { return x.to(at::kFloat).contiguous(); }
  Tensor part(const Tensor& x, int64_t start) const { return x.slice(2, start, start + length_); }

  Tensor weights(int64_t start) const {
    const Tensor scores = (wide(part(heads_.q, start)) * scale_).matmul(k_.mT());
    if (heads_.mask.defined()) {
      const Tensor mask =
          part(heads_.mask.expand({scores.size(0), scores.size(1), heads_.q.size(2), scores.size(3)}), start);
      mask.scalar_type() == at::kBool ? scores.masked_fill_(mask.logical_not(), -INFINITY) : scores.add_(mask);
    }
    if (heads_.causal)
      scores.masked_fill_(at::ones(scores.sizes().slice(2), scores.options().dtype(at::kBool)).triu_(start + 1),
                          -INFINITY);
    return scores.softmax(3);
  }

  const Heads& heads_;
  Tensor k_, v_;
  double scale_;
  int64_t length_;
};

const AttentionBackend chunked{
    "chunked", [](const Heads&) { return true; }, [](const Heads& h) { return Chunks(h).forward(); },
    [](const Heads& h, const Tensors&, const Tensor& gradient) { return Chunks(h).backward(gradient); }};

/// PyTorch's rule: up to 9.15.0, cuDNN can give NaN gradients for lengths that 128 does not divide.
bool has_sound_cudnn() {
  const auto& hooks = at::detail::getCUDAHooks();
  return hooks.hasCuDNN() && hooks.versionRuntimeCuDNN() > 91500;  // a build for the CPU can plan for a named card
}

/// Why cuDNN is not worth trying unless it is asked for.
std::string against_cudnn(const Platform& platform) {
  if (at::globalContext().deterministicAlgorithms()) return "it is not deterministic";
  if (platform.capability > 0 && !has_sound_cudnn()) return "cuDNN before 9.15.1 can give NaN gradients";
  return attention_obstacle("cudnn", platform);
}

}  // namespace

const AttentionBackend& chunked_attention() { return chunked; }

std::string attention_obstacle(const std::string& choice, const Platform& platform) {
  if (platform.device.is_cpu()) return choice == "cudnn" || choice == "efficient" ? "it needs a GPU" : "";
  const bool too_old = platform.capability > 0 && platform.capability < 80;
  return too_old && (choice == "cudnn" || choice == "flash") ? "it needs a GPU of compute capability 8.0" : "";
}

std::vector<AttentionBackend> attention_backends(const std::string& choice, const Platform& platform) {
  if (choice == "plain") return {chunked};
  if (platform.device.is_cpu()) return {cpu_flash, chunked};
  if (choice == "efficient") return {memory_efficient, chunked};

  std::vector<AttentionBackend> backends{memory_efficient, chunked};
  const std::string against_flash = attention_obstacle("flash", platform);
  against_flash.empty() ? void(backends.insert(backends.begin(), flash))
                        : fast_path::unsuited("flash kernel for attention", against_flash);
  if (choice == "flash") return backends;

  const char* const path = "cuDNN kernel for attention";
  const std::string against = against_cudnn(platform);
  const bool is_fastest = platform.capability == 90 || platform.capability == 100 || platform.capability == 103;
  if (!against.empty() && (choice == "auto" || at::globalContext().deterministicAlgorithms())) {
    fast_path::unsuited(path, against);
  } else {
    backends.insert(is_fastest || choice == "cudnn" ? backends.begin() : backends.end() - 1, cudnn);
  }
  return backends;
}

}  // namespace fused
