// RMS norms and rotations, alone or on the way into attention.

#include "fused.h"
#include "rows.h"

namespace fused {

using namespace gesso;

namespace {

/// Tensors of one shape that go through one launch. One without a norm is copied.
struct Part {
  Tensor input;
  Weight norm;
};

/// What all parts of a launch share.
struct Manner {
  double epsilon;
  float offset = 0;
  bool halves = false;
};

template <class ForHalves, class Kernel>
void launch_in(const Manner& manner, const Kernel& kernel, const Tensor& x) {
  if (!manner.halves) return launch(kernel, x);
  ForHalves halves{{}, kernel.grid, kernel};
  halves.grid.width /= 2;
  launch(halves, x);
}

/// It spreads the arithmetic that finds a short row over a few of them.
constexpr int64_t tokens_in_item = 4;

/// For all parts, each of which has the heads of `x`. Long rows are no heads, and a warp takes each alone.
Grid grid_of_parts(const Tensor& x, size_t parts, int64_t run_length) {
  const Grid one = grid(x);
  return {one.batches, one.tokens, one.heads * static_cast<uint32_t>(parts), one.width,
          static_cast<uint32_t>(run_length)};
}

/// `rotation` is [1 or B, T, D], or undefined.
void normalise(const std::vector<Part>& parts, const Tensor& rotation, const Tensors& outputs, const Manner& manner) {
  const Tensor& x = parts[0].input;
  HeadsForward kernel{{},
                      grid_of_parts(x, parts.size(), x.dim() == 4 ? tokens_in_item : 1),
                      {},
                      grid(x).heads,
                      rows(rotation),
                      static_cast<float>(manner.epsilon),
                      manner.offset};
  Tensors weights;
  for (size_t i = 0; i < parts.size(); ++i)
    kernel.parts[i] = {rows(parts[i].input), rows(weights.emplace_back(with_whole_rows(parts[i].norm.get()))),
                       rows(outputs[i])};
  launch_in<HalvesForward>(manner, kernel, x);
}

/// Fills the inputs' gradients, and returns those of the first two parts' weights, if any is wanted.
Tensors normalise_backward(const std::vector<Part>& parts, const Tensor& rotation, const Tensors& gradients,
                           const Tensors& results, bool wants_weights, const Manner& manner) {
  const Tensor& x = parts[0].input;
  HeadsBackward kernel{{},
                       grid_of_parts(x, parts.size(), wants_weights ? summed_tokens : tokens_in_item),
                       {},
                       grid(x).heads,
                       rows(rotation),
                       static_cast<float>(manner.epsilon),
                       manner.offset};
  Tensors held;
  Tensors sums;
  Tensors totals;
  for (size_t i = 0; i < parts.size(); ++i) {
    const Rows gradient = rows(held.emplace_back(with_whole_rows(gradients[i])));
    const Tensor weight = held.emplace_back(with_whole_rows(parts[i].norm.get()));
    kernel.parts[i] = {gradient, rows(parts[i].input), rows(weight), rows(results[i])};
    if (!wants_weights || !weight.defined()) continue;
    kernel.parts[i].weight_sums = rows(sums.emplace_back(run_sums(x, kernel.grid)));
    totals.push_back(like(weight));
  }
  launch_in<HalvesBackward>(manner, kernel, x);
  if (wants_weights) add_up(sums, totals);
  totals.resize(2);
  return totals;
}

bool fits(const Tensor& rotation, const Tensor& x, int64_t tokens) {
  const Shape shape = rotation.dim() == 2 ? Shape{tokens, x.size(3)} : Shape{x.size(0), tokens, x.size(3)};
  return x.size(3) % 2 == 0 && rotation.sizes() == shape && rotation.scalar_type() == at::kFloat &&
         rotation.device() == x.device() && !rotation.requires_grad();
}

Tensor as_rows(const Tensor& rotation) {
  return rotation.dim() == 2 ? with_whole_rows(rotation).unsqueeze(0) : with_whole_rows(rotation);
}

Tensor normed(const Tensor& x, const Weight& norm, const Tensor& rotation, double epsilon, const Settings& settings) {
  const Tensor weight = norm.get();
  if (!matches(weight, x, x.size(-1))) return {};
  const auto make = [=](const Tensors& from) {
    Tensor y = like(from[0]);
    normalise({{from[0], norm}}, from[1], {y}, {epsilon});
    return y;
  };
  const auto backward = [=, room = GradientRoom(x)](const Backward& pass) {
    const Tensor dx = room_or_new(room, pass.saved[0]);
    return Tensors{dx, normalise_backward({{pass.saved[0], norm}}, pass.saved[1], pass.gradients, {dx}, pass.wanted[1],
                                          {epsilon})[0]};
  };
  return with_backward({x, weight}, [&] {
    const Tensors from{with_whole_rows(x), as_rows(rotation)};
    return Forward{.outputs = {make(from)}, .saved = from, .backward = backward, .remake = settings.recipe(from, make)};
  })[0];
}

/// Gives attention the q, k and v of all streams, without a join either way. Its inputs are each stream's q, k, v and
/// two weights. Its sources are each one's q, k and v, and then the rotation.
class JointHeads {
 public:
  static constexpr size_t stream_inputs = 5;

  explicit JointHeads(const ops::JointAttention& op)
      : manner_{op.epsilon, op.norm_offset, op.turns_halves && op.rotation.defined()} {
    for (const auto& stream : op.streams) {
      streams_.push_back({.first = tokens_,
                          .tokens = stream.q.size(1),
                          .norms = {stream.q_norm, stream.k_norm},
                          .rooms = {GradientRoom(stream.q), GradientRoom(stream.k), GradientRoom(stream.v)}});
      tokens_ += stream.q.size(1);
    }
  }

  /// [parts, B, T, H, D]. A lone stream's v is read where it is.
  Tensor make(const Tensors& sources) const {
    const int64_t count = streams_.size() == 1 ? 2 : 3;
    const Tensor& q = sources[0];
    Tensor all = q.new_empty({count, q.size(0), tokens_, q.size(2), q.size(3)});
    for (size_t i = 0; i < streams_.size(); ++i) {
      std::vector<Part> parts = parts_of(i, sources);
      parts.resize(count);
      normalise(parts, own_tokens(i, sources.back()), all.narrow(2, streams_[i].first, streams_[i].tokens).unbind(),
                manner_);
    }
    return all;
  }

  Tensors backward(const Backward& pass) const {
    Tensors all;
    for (size_t i = 0; i < streams_.size(); ++i) {
      Tensors gradients;
      Tensors results;
      for (size_t part = 0; part < 3; ++part) {
        gradients.push_back(own_tokens(i, pass.gradients[part]));
        results.push_back(room_or_new(streams_[i].rooms[part], gradients.back()));
      }
      std::vector<Part> parts = parts_of(i, pass.saved);
      parts[2].input.reset();
      const bool wants_weights = pass.wanted[stream_inputs * i + 3] || pass.wanted[stream_inputs * i + 4];
      const Tensors of_weights =
          normalise_backward(parts, own_tokens(i, pass.saved.back()), gradients, results, wants_weights, manner_);
      all.insert(all.end(), {results[0], results[1], results[2], of_weights[0], of_weights[1]});
    }
    return all;
  }

 private:
  struct Stream {
    int64_t first, tokens;
    std::array<Weight, 2> norms;
    std::array<GradientRoom, 3> rooms;
  };

  std::vector<Part> parts_of(size_t stream, const Tensors& sources) const {
    const auto& norms = streams_[stream].norms;
    return {{sources[3 * stream], norms[0]}, {sources[3 * stream + 1], norms[1]}, {sources[3 * stream + 2], {}}};
  }

  Tensor own_tokens(size_t stream, const Tensor& x) const {
    return x.defined() ? x.narrow(1, streams_[stream].first, streams_[stream].tokens) : x;
  }

  std::vector<Stream> streams_;
  int64_t tokens_ = 0;
  Manner manner_;
};

}  // namespace

Tensor rms_norm(const ops::RmsNorm& op, const Settings& settings) {
  return suits(op.x, 3) || suits(op.x, 4) ? normed(op.x, op.weight, {}, op.epsilon, settings) : Tensor();
}

Tensor norm_rope(const ops::NormRope& op, const Settings& settings) {
  if (!suits(op.x, 4) || !fits(op.rotation, op.x, op.x.size(1))) return {};
  return normed(op.x, op.weight, op.rotation, op.epsilon, settings);
}

Tensor joint_attention(const ops::JointAttention& op, const Settings& settings) {
  const Tensor& first = op.streams.at(0).q;
  Tensors inputs;
  int64_t tokens = 0;
  bool takes = suits(first, 4);
  for (const auto& [q, k, v, q_norm, k_norm] : op.streams) {
    const auto is_alike = [&, own = q.size(1)](const Tensor& x) {
      return x.numel() > 0 && matches(x, first, {first.size(0), own, first.size(2), first.size(3)});
    };
    const Tensors weights{q_norm.get(), k_norm.get()};
    const auto is_weight = [&](const Tensor& x) { return !x.defined() || matches(x, first, first.size(3)); };
    takes = takes && is_alike(q) && is_alike(k) && is_alike(v) && std::ranges::all_of(weights, is_weight);
    inputs.insert(inputs.end(), {q, k, v, weights[0], weights[1]});
    tokens += q.size(1);
  }
  if (!takes || (op.rotation.defined() && !fits(op.rotation, first, tokens))) return op.plain();

  const auto heads = std::make_shared<const JointHeads>(op);
  const auto [q, k, v] = unpack<3>(with_backward(inputs, [&] {
    Tensors from;
    for (const auto& stream : op.streams)
      from.insert(from.end(), {with_whole_rows(stream.q), with_whole_rows(stream.k), with_whole_rows(stream.v)});
    from.push_back(as_rows(op.rotation));
    Tensors outputs = heads->make(from).unbind();
    outputs.resize(3, from[2]);
    for (Tensor& output : outputs) output = output.detach();
    return Forward{.outputs = outputs,
                   .saved = from,
                   .backward = [heads](const Backward& pass) { return heads->backward(pass); },
                   .remake = settings.recipe(from, [heads](const Tensors& sources) { return heads->make(sources); })};
  }));
  return ops::run(ops::Attention{.q = q, .k = k, .v = v, .mask = op.mask});
}

}  // namespace fused
