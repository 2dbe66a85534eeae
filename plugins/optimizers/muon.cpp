// Jordan et al., "Muon" (2024): a hidden matrix moves by its momentum, with all singular values brought near 1.

#include "fused_pass.h"
#include "optimizers.h"
#include "stack.h"

namespace optimizers {

using namespace gesso;

namespace {

constexpr const char* as_adamw = "match_rms_adamw";

/// The products' cost grows as the square of the shorter side, so a LoRA's is small in either type.
at::ScalarType iteration_type(const Tensor& matrices, const Options& options) {
  constexpr int64_t longest_cheap_side = 128;
  const auto& precision = options.get<std::string>("ns_precision");
  const bool is_costly = std::min(matrices.size(1), matrices.size(2)) > longest_cheap_side;
  return precision == "bf16" || (precision == "auto" && is_costly && matrices.is_cuda()) ? at::kBFloat16 : at::kFloat;
}

/// The Newton-Schulz iteration, with the author's quintic. It overwrites [stack, rows, columns] with the result.
void orthogonalise(const Tensor& matrices, const Options& options) {
  constexpr double linear = 3.4445, cubic = -4.775, quintic = 2.0315;
  matrices.div_(norm_of_each(matrices).add_(1e-7));
  const Tensor wide = matrices.size(1) > matrices.size(2) ? matrices.mT() : matrices;
  Tensor x = wide.to(iteration_type(matrices, options));
  for (int64_t i = 0; i < options.get<int64_t>("ns_steps"); ++i) {
    Tensor gram = x.bmm(x.mT());
    gram = gram.baddbmm(gram, gram, cubic, quintic);
    x = x.baddbmm(gram, x, linear);
  }
  wide.copy_(x);
}

/// Every rank gets the whole matrix, and keeps its own rows of the result.
void orthogonalise_shard(const Tensor& own, const Parameter& parameter, const Update& update, const Options& options) {
  const Tensor whole = at::zeros({1, parameter.rows, own.size(2)}, own.options());
  const Tensor rows = whole.slice(1, parameter.first_row, parameter.first_row + own.size(1)).copy_(own);
  update.sum_over_ranks(whole);
  orthogonalise(whole, options);
  own.copy_(rows);
}

void step_matrices(const Stack& stack, const Update& update, const Options& options) {
  const Parameter& first = stack.first();
  const auto beta = options.get<double>("momentum");
  const Tensor change = stack.gradients();
  {
    const Tensor momentum = stack.changed("momentum", [&](const Tensor& state) { state.lerp_(change, 1 - beta); });
    change.lerp_(momentum, options.get<bool>("nesterov") ? beta : 1);
  }
  const Tensor matrices = change.flatten(2);
  first.is_shard ? orthogonalise_shard(matrices, first, update, options) : orthogonalise(matrices, options);

  const auto rows = static_cast<double>(first.rows);
  const auto columns = static_cast<double>(matrices.size(2));
  const double scale = options.get<std::string>("adjust_lr_fn") == as_adamw ? 0.2 * std::sqrt(std::max(rows, columns))
                                                                            : std::sqrt(std::max(1.0, rows / columns));
  const Tensor values = stack.values();
  stack.set_values(values.sub_(change.mul_(scale).add_(values, options.get<double>("weight_decay")), first.rate));
}

Option choice(std::string name, std::vector<std::string> words, std::string help) {
  return {.name = std::move(name), .fallback = words[0], .help = std::move(help), .words = words};
}

Option of_adamw(Option option) {
  option.help = "AdamW's " + option.name;
  option.name.insert(0, "adam_");
  return option;
}

class Muon final : public PlacedOptimizer {
 public:
  std::string summary() const override {
    return "Orthogonalised momentum for the blocks' matrices, and AdamW for the rest";
  }

  OptimizerTraits traits(const Options& options) const override {
    return options.get<std::string>("adjust_lr_fn") == as_adamw ? with_rates(1e-4, 1e-7, 1e-2)
                                                                : with_rates(1e-3, 1e-6, 5e-2);
  }

  std::vector<Option> options() const override {
    return {
        number("momentum", 0.95, "The share of the last average that is kept", 0, highest_beta),
        flag("nesterov", true, "Whether the momentum looks one step ahead"),
        weight_decay(0),
        choice(
            "adjust_lr_fn", {as_adamw, "original"},
            "A step is scaled by 0.2 sqrt(longer side), which suits AdamW's rates; or by sqrt(max(1, rows / columns))"),
        integer("ns_steps", 5, "The Newton-Schulz iterations in a step", 1, 99),
        choice("ns_precision", {"auto", "fp32", "bf16"},
               "Their type; auto is bf16 on a GPU for a matrix with both sides above 128"),
        number("adam_lr_ratio", 1, "AdamW's rate over Muon's"),
        of_adamw(betas(0.9, 0.95)),
        of_adamw(epsilon(1e-10)),
        of_adamw(weight_decay(0))};
  }

  TensorMap initial_state_at(const Tensor& value, const ParameterPlace& place,
                             const Options& /*options*/) const override {
    const auto zeros = [&] { return fp32_zeros(value, value.sizes()); };
    return is_hidden_matrix(value, place) ? TensorMap{{"momentum", zeros()}}
                                          : TensorMap{{"mean", zeros()}, {"square", zeros()}};
  }

  void step_at(const Update& update, const std::vector<ParameterPlace>& places, const Options& options) const override {
    std::vector<Parameter> matrices;
    std::vector<Parameter> others;
    for (size_t i = 0; const Parameter& one : update.parameters)
      (is_hidden_matrix(one.value, places[i++]) ? matrices : others).push_back(one);
    for (const Stack& stack : stacks_of(matrices)) step_matrices(stack, update, options);
    for (Parameter& one : others) one.rate *= options.get<double>("adam_lr_ratio");
    run_pass(Plain<AdamW>{adamw_rule(update.number, options, "adam_")}, others);
  }

 private:
  static bool is_hidden_matrix(const Tensor& value, const ParameterPlace& place) {
    return place.in_block && value.dim() >= 2;
  }
};

}  // namespace

std::unique_ptr<Optimizer> muon() { return std::make_unique<Muon>(); }

}  // namespace optimizers
