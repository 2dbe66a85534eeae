// Attention as a chain of back ends. Each is probed on every class of shapes before it is first used there.

#include <ATen/CPUGeneratorImpl.h>
#include <gesso/error.h>

#include <set>

#include "attention_backends.h"
#include "fused.h"

namespace fused {

using namespace gesso;

namespace {

/// The libraries read rows in 16-byte pieces.
Tensor readable(const Tensor& x) {
  const auto whole_pieces = [&](int64_t elements) { return elements * x.element_size() % 16 == 0; };
  const bool as_it_is =
      x.stride(3) == 1 &&
      (x.is_cpu() || (whole_pieces(x.storage_offset()) && std::ranges::all_of(x.strides().slice(0, 3), whole_pieces)));
  return (as_it_is ? x : x.clone(at::MemoryFormat::Contiguous)).transpose(1, 2);
}

/// From q, k and v as [B, T, H, D], and the mask.
Heads heads_of(const Tensors& tensors, bool causal, std::optional<double> scale) {
  return {.q = readable(tensors[0]),
          .k = readable(tensors[1]),
          .v = readable(tensors[2]),
          .mask = tensors[3],
          .causal = causal,
          .scale = scale};
}

Tensors both_ways(const AttentionBackend& backend, const Heads& heads, const Tensor& gradient) {
  const Tensors results = backend.forward(heads);
  Tensors all = backend.backward(heads, results, gradient);
  all.push_back(results[0]);
  return all;
}

/// Throws unless the back end agrees with the plain one on a small input with these heads.
void probe(const AttentionBackend& backend, const Heads& like) {
  const at::NoGradGuard no_grad;
  const at::Generator generator = at::detail::createCPUGenerator(0);
  const auto random = [&](int64_t tokens) {
    return at::randn({1, tokens, 2, like.q.size(3)}, generator).to(like.q.options()).transpose(1, 2);
  };
  constexpr int64_t queries = 70;
  const int64_t keys = like.causal ? queries : 77;
  Heads heads{.q = random(queries), .k = random(keys), .v = random(keys), .causal = like.causal};
  if (like.mask.defined()) {
    const Tensor bias = at::randn({queries, keys}, generator);
    const Tensor mask = like.mask.scalar_type() == at::kBool ? bias.gt(0).fill_diagonal_(true) : bias;
    heads.mask = (is_for_keys(like.mask) ? mask.narrow(0, 0, 1) : mask).to(like.mask.options());
  }
  const Tensor gradient = random(queries);
  const Tensors expected = both_ways(chunked_attention(), heads, gradient);
  const Tensors actual = both_ways(backend, heads, gradient);
  for (size_t i = 0; i < expected.size(); ++i) {
    const auto error =
        ((actual[i] - expected[i]).to(at::kFloat).norm() / expected[i].to(at::kFloat).norm()).item<double>();
    if (!(error < (like.q.element_size() == 2 ? 3e-2 : 1e-4)))
      throw std::runtime_error(concat("its probe is off by ", error));
  }

  // Trained models have scores far below zero. A key that a back end adds as padding must still get no weight.
  const double pull = std::sqrt(120 * std::sqrt(static_cast<double>(like.q.size(3))));
  heads.q.select(3, 0).fill_(pull);
  heads.k.select(3, 0).fill_(-pull);
  for (const Tensor& result : both_ways(backend, heads, gradient)) {
    if (!result.isfinite().all().item<bool>()) throw std::runtime_error("its probe is not finite for scores near -120");
  }
}

Tensor attend(const ops::Attention& op, const AttentionBackend& backend) {
  static std::set<std::string> probed;
  // A trace has its own version, which saves what these do.
  if (op.q.is_meta() || (op.mask.defined() && op.mask.requires_grad())) return {};
  const auto for_every_head = [&](const Tensor& x) {
    return x.size(2) == op.q.size(2) ? x : x.repeat_interleave(op.q.size(2) / x.size(2), 2);
  };
  const Tensors given{op.q, for_every_head(op.k), for_every_head(op.v), op.mask};
  const Heads heads = [&] {
    const at::NoGradGuard no_grad;
    return heads_of(given, op.causal, op.scale);
  }();
  if (!backend.takes(heads)) return {};
  const bool is_last = backend.name == chunked_attention().name;
  if (const std::string kind =
          concat(backend.name, op.q.device(), op.q.scalar_type(), op.q.size(3), ' ', op.causal, is_for_keys(op.mask),
                 op.mask.defined() ? op.mask.scalar_type() : at::ScalarType::Undefined);
      !probed.contains(kind)) {
    if (!is_last) probe(backend, heads);
    probed.insert(kind);
  }

  const auto backward = [backend, causal = op.causal, scale = op.scale](const Backward& pass) {
    const Heads saved = heads_of(pass.saved, causal, scale);
    const Tensor gradient = pass.gradients[0].contiguous().unflatten(2, {saved.q.size(1), -1}).transpose(1, 2);
    Tensors gradients = backend.backward(saved, {pass.saved.begin() + 4, pass.saved.end()}, gradient);
    for (Tensor& one : gradients) one = one.transpose(1, 2);
    return gradients;
  };
  return with_backward({given[0], given[1], given[2]}, [&] {
    Tensors saved = given;
    std::ranges::copy(worth_keeping([&] { return backend.forward(heads); }), std::back_inserter(saved));
    return Forward{.outputs = {saved[4].transpose(1, 2).flatten(2).detach()}, .saved = saved, .backward = backward};
  })[0];
}

Tensor attend_fastest(const ops::Attention& op, const std::vector<AttentionBackend>& backends, Tuner& tuner) {
  if (op.q.is_meta() || op.k.size(2) != op.q.size(2)) return {};
  const bool trains = at::GradMode::is_enabled();
  std::vector<const AttentionBackend*> able;
  size_t best = 0;
  {
    const at::NoGradGuard no_grad;
    const Heads heads = heads_of({op.q, op.k, op.v, op.mask}, op.causal, op.scale);
    std::vector<Tuner::Candidate> candidates;
    for (const AttentionBackend& backend : backends) {
      if (!backend.takes(heads)) continue;
      able.push_back(&backend);
      candidates.push_back(
          {backend.name, [&] { trains ? both_ways(backend, heads, heads.q.clone()) : backend.forward(heads); }});
    }
    best = tuner.choose(concat("attention ", at::IntArrayRef(op.signature()), trains), candidates);
  }
  return attend(op, *able[best]);
}

}  // namespace

std::vector<Kernel> attention_kernels(const std::string& choice, const Platform& platform, const Settings& settings) {
  const std::vector<AttentionBackend> backends = attention_backends(choice, platform);
  std::vector<Kernel> kernels;
  if (settings.tuner && choice == "auto") {
    kernels.push_back(make_kernel<ops::Attention>(
        "tuned",
        [backends, tuner = settings.tuner](const ops::Attention& op) { return attend_fastest(op, backends, *tuner); }));
  }
  for (const AttentionBackend& backend : backends) {
    kernels.push_back(
        make_kernel<ops::Attention>(backend.name, [backend](const ops::Attention& op) { return attend(op, backend); }));
  }
  std::for_each(kernels.begin(), kernels.end() - 1, [](Kernel& kernel) { kernel.probes_itself = true; });
  return kernels;
}

}  // namespace fused
