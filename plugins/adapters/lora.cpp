#include "lora.h"

namespace adapters {
namespace {

/// The updates of a fused matrix's parts, as one pair. Parts with different down matrices add up their ranks.
ops::Lora joined(const AdapterSite& site, std::vector<StoredUpdate>& updates) {
  Tensors downs;
  Tensors ups;
  for (StoredUpdate& stored : updates) {
    const ops::Lora part = take_update(site, stored);
    const Tensor up = on_all_rows(part.up * part.scale, stored.rows, site);
    if (!downs.empty() && downs.back().equal(part.down)) {
      ups.back() += up;
    } else {
      downs.push_back(part.down);
      ups.push_back(up);
    }
  }
  return {.down = at::cat(downs), .up = at::cat(ups, 1), .scale = 1};
}

}  // namespace

Tensor Lora::apply(ops::Linear layer, double strength, const Dropout& dropout) const {
  const double scale = update_.scale * strength;
  if (dropout) {
    const Tensor low = dropout(at::linear(layer.x, update_.down.to(layer.x.scalar_type())));
    return ops::run(layer).add(at::linear(low, update_.up.to(low.scalar_type())), scale);
  }
  layer.loras.push_back({.down = update_.down, .up = update_.up, .scale = scale});
  return ops::run(layer);
}

Tensor Lora::added_to(const ops::Convolution& layer, const Dropout& dropout) const {
  Tensor low = convolved(layer, update_.down);
  if (dropout) low = dropout(low.movedim(1, -1)).movedim(-1, 1);
  return at::conv2d(low, (update_.up * update_.scale).to(low.scalar_type()).unsqueeze(2).unsqueeze(3));
}

std::map<std::string, TensorMap> Lora::to_kohya(const AdapterSite& site) const {
  return {{"", kohya_tensors(update_, site, site.rows)}};
}

TensorMap kohya_tensors(const ops::Lora& update, const AdapterSite& site, const RowSpan& rows) {
  return {{"lora_down.weight", site.as_filters(update.down)},
          {"lora_up.weight", site.as_stored(rows.reordered(update.up))},
          {"alpha", alpha_tensor({update.down.size(0), update.scale})}};
}

ops::Lora fresh_update(const AdapterSite& site, const AdapterKind::Uniform& uniform, const Options& options) {
  const auto rank = options.get<int64_t>("rank");
  return {.down = random_matrix(rank, site.in, uniform),
          .up = at::zeros({site.out, rank}, at::device(site.device)),
          .scale = options.get<double>("alpha") / static_cast<double>(rank)};
}

ops::Lora take_update(const AdapterSite& site, StoredUpdate& stored) {
  const Tensor down = stored.take("lora_down.weight");
  const Tensor up = stored.take("lora_up.weight");
  if (!down.defined() || !up.defined() || down.dim() != 2 || down.numel() == 0 || down.size(1) != site.in ||
      up.sizes() != at::IntArrayRef{stored.rows.count, down.size(0)})
    stored.does_not_fit(site);
  const auto rank = static_cast<double>(down.size(0));
  const double by_peft = stored.peft_alpha ? *stored.peft_alpha / (stored.rank_stabilised ? std::sqrt(rank) : rank) : 1;
  return {.down = down, .up = stored.rows.reordered(up), .scale = take_scale(stored, down.size(0)).value_or(by_peft)};
}

// Only an export of ours keeps its alpha. Any other scale goes into the up matrix.
ops::Lora take_whole_update(const AdapterSite& site, std::vector<StoredUpdate>& updates) {
  const ops::Lora update = updates[0].as_exported ? take_update(site, updates[0]) : joined(site, updates);
  return {.down = update.down.to(site.device), .up = update.up.to(site.device), .scale = update.scale};
}

std::vector<Option> LoraKind::options() const {
  return {{"lr_ratio", OptionType::number, 1.0, "LoRA+: the up matrices' learning rate over the down matrices'", 1e-3,
           1e4}};
}

AdapterTraits LoraKind::traits(const Options& /*options*/) const {
  return {.has_rank = true, .takes_dropout = true, .is_low_rank = true};
}

std::unique_ptr<LayerAdapter> LoraKind::create(const AdapterSite& site, const Uniform& uniform,
                                               const Options& options) const {
  return std::make_unique<Lora>(fresh_update(site, uniform, options));
}

// PEFT's raw state has the adapter's name, "default", in each key.
std::map<std::string, std::string> LoraKind::suffixes() const {
  std::map<std::string, std::string> all{{"alpha", "alpha"}};
  for (const auto& [way, letter] : {std::pair("down", "A"), {"up", "B"}}) {
    for (const char* ending : {"", ".weight", ".default.weight"})
      all[concat("lora_", letter, ending)] = concat("lora_", way, ".weight");
    for (const char* start : {"", "lora_", "lora.", "lora_linear_layer."})
      all[concat(start, way, ".weight")] = concat("lora_", way, ".weight");
  }
  return all;
}

std::unique_ptr<LayerAdapter> LoraKind::read(const AdapterSite& site, std::vector<StoredUpdate>& updates) const {
  if (!has_factors(updates[0]) || has_magnitudes(updates[0])) return nullptr;
  return std::make_unique<Lora>(take_whole_update(site, updates));
}

std::unique_ptr<AdapterKind> lora() { return std::make_unique<LoraKind>(); }

}  // namespace adapters
