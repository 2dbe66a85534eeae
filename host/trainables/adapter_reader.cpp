#include "trainables/adapter_reader.h"

#include <gesso/log.h>

#include "files/changes.h"
#include "files/safetensors.h"
#include "trainables/adapter_keys.h"
#include "trainables/peft_config.h"
#include "util/text.h"

namespace gesso {
namespace {

/// The rows of the update that these tensors give, if they say.
std::optional<int64_t> rows_in(const TensorMap& tensors) {
  const auto rows = [&](const std::string& name) -> int64_t {
    const auto entry = tensors.contains(name) ? tensors.find(name) : tensors.find(name + "_a");
    return entry != tensors.end() && entry->second.dim() > 0 ? entry->second.size(0) : 0;
  };
  const int64_t found =
      std::max({rows("lora_up.weight"), rows("lokr_w1") * rows("lokr_w2"), rows("diff"), rows("diff_b")});
  return found > 0 ? std::optional(found) : std::nullopt;
}

class AdapterFile {
 public:
  AdapterFile(const OpenedModel& opened, const fs::path& path, double strength, at::Device device)
      : model_(opened.info().name),
        path_(path),
        file_(path),
        peft_(path, file_.metadata()),
        index_(opened),
        strength_(strength),
        device_(device) {}

  void attach() {
    std::map<std::string, std::string> stems;  // diffusers' export in kohya's form spells one stem in two ways
    std::map<std::string, TensorMap> by_stem;
    for (const auto& [key, tensor] : file_.tensors()) {
      if (is_passed_over(key)) continue;
      const auto [spelled, suffix] = split_key(key);
      const std::string& stem = stems.try_emplace(underscored(spelled), spelled).first->second;
      if (suffix.empty() || !by_stem[stem].emplace(suffix, values_of(key, suffix, tensor)).second) left_.push_back(key);
      keys_[{stem, suffix}] = key;
    }
    for (auto& [stem, tensors] : by_stem) {
      if (const auto bias = tensors.extract("diff_b")) place(stem, "bias", {{"diff_b", bias.mapped()}});
      if (!tensors.empty()) place(stem, "weight", tensors);
    }
    for (auto& [layer, found] : layers_) layer->adapter = read(*layer, found);
    for (const auto& [weight, offset] : offsets_) weight->offset = offset.to(device_);
    if (!left_.empty()) {
      fail(path_, " has ", counted(std::ssize(left_), "tensor"), " that no layer of ", model_, " takes (",
           join_some(left_, 3), "). Use a LoRA, DoRA or LoKr of linear layers that was made for this model.");
    }
    if (layers_.empty())
      fail(path_, " has no LoRA, DoRA or LoKr for any linear layer. Check that it is the right file.");
  }

 private:
  struct Found {
    const Network* network = nullptr;
    std::vector<AdapterTensors> updates;
  };

  [[noreturn]] void refuse(const char* kind, const std::string& key) const {
    fail(path_, " is ", kind, " (see ", key,
         "), which Gesso does not read. Use a LoRA, DoRA or LoKr of linear layers.");
  }

  bool is_passed_over(const std::string& key) {
    if (key.find(".hada_") != std::string::npos) refuse("a LoHa", key);
    if (key.ends_with(".lora_mid.weight") || key.ends_with(".lokr_t2")) refuse("a LoCon, with convolutions", key);
    if (!key.starts_with("bundle_emb.")) return false;
    if (!std::exchange(has_warned_, true) && !device_.is_meta())
      log::warn(
          concat(path_, " also holds an embedding (", key, "), which is not used. Its word is read as plain text."));
    return true;
  }

  /// Some trainers save a linear layer's matrices as 1x1 convolutions.
  Tensor values_of(const std::string& key, const std::string& suffix, const Tensor& stored) const {
    const bool pointwise = stored.dim() == 4 && stored.size(2) * stored.size(3) == 1;
    Tensor values = (pointwise ? stored.flatten(1) : stored).to(at::kFloat, false, /*copy=*/true);
    if (suffix != "alpha" && !std::isfinite(values.sum().item<double>()))
      fail(path_, ": ", key, " holds NaN or infinity. The file is damaged, or its training failed. Use another.");
    return values;
  }

  void place(const std::string& stem, const std::string& tensor, const TensorMap& tensors) {
    const std::vector<KeyPlace> places = index_.find(stem, tensor);
    if (places.empty()) return index_.is_dropped(stem) ? void() : leave(stem, tensors);
    const auto fitting =
        std::ranges::find(places, rows_in(tensors), [](const KeyPlace& one) { return std::optional(one.rows.count); });
    const KeyPlace& place = fitting != places.end() ? *fitting : places[0];
    if (place.weight->shape.size() > 2) refuse("a LoCon, with convolutions", stem);
    if (place.layer != nullptr && tensors.contains("diff")) refuse("a difference of whole matrices", stem);
    if (place.layer != nullptr ? place.layer->unused : place.weight->is_buffer) return;

    AdapterTensors update{
        .tensors = tensors, .stem = stem, .name = concat(path_, ": ", stem), .rows = place.rows, .strength = strength_};
    peft_.apply(update, place.network->spec.folder);
    if (place.layer == nullptr) return add_offset(place, update);
    Found& found = layers_[place.layer];
    const auto later =
        std::ranges::find_if(found.updates, [&](const auto& one) { return one.rows.first > place.rows.first; });
    found.network = place.network;
    found.updates.insert(later, std::move(update));
  }

  void leave(const std::string& stem, const TensorMap& tensors) {
    for (const auto& [suffix, tensor] : tensors) left_.push_back(keys_.at({stem, suffix}));
  }

  /// For a bias, a norm or an embedding, which ComfyUI's extraction and LyCORIS's train_norm change.
  void add_offset(const KeyPlace& place, AdapterTensors& update) {
    for (const auto& [suffix, tensor] : update.tensors)
      place.network->offset_sources[keys_.at({update.stem, suffix})] = tensor;
    Shape shape = place.weight->shape;
    Tensor change = update.take(update.tensors.contains("diff") ? "diff" : "diff_b");
    if (!change.defined() && shape.size() == 2) {
      const ops::Lora lora = update.take_lora({.in = shape[1]});
      change = lora.up.mm(lora.down) * lora.scale;
    }
    Tensor& offset = offsets_.try_emplace(place.weight, at::zeros(shape)).first->second;
    if (!shape.empty()) shape[0] = place.rows.count;
    if (shape.empty() || !change.defined() || change.sizes() != shape)
      fail(update.name, " does not fit that weight, which is ", at::IntArrayRef(shape),
           ". Use the model that it was made for.");
    offset.narrow(0, place.rows.first, place.rows.count).add_(place.rows.reordered(change), strength_);
    update.take("alpha");
    leave(update.stem, update.tensors);
  }

  std::shared_ptr<HostAdapter> read(const LinearSite& layer, Found& found) {
    std::vector<AdapterTensors>& updates = found.updates;
    for (size_t i = 1; i < updates.size(); ++i) {
      if (updates[i].rows.first < updates[i - 1].rows.first + updates[i - 1].rows.count)
        fail(updates[i].name, " changes the same rows as ", updates[i - 1].stem, ". Use a file with one form of keys.");
    }
    const TensorMap& first = updates[0].tensors;
    const auto magnitude = first.find("dora_scale");
    std::shared_ptr<HostAdapter> adapter;
    if (first.contains("lokr_w1") || first.contains("lokr_w1_a")) {
      if (magnitude != first.end()) refuse("a LoKr with DoRA's magnitudes", updates[0].stem);
      adapter = read_lokr(layer, updates, device_);
    } else if (magnitude != first.end() && magnitude->second.sizes() == at::IntArrayRef{1, layer.in}) {
      adapter = read_column_dora(layer, updates, device_);
    } else {
      const bool as_exported =
          updates[0].rows.count == layer.out && updates[0].stem == kohya_key(*found.network, layer);
      adapter = read_lora(target_of(*found.network, layer), updates, as_exported, device_);
    }
    for (const AdapterTensors& update : updates) leave(update.stem, update.tensors);
    return adapter;
  }

  std::string model_, path_;
  Safetensors file_;
  PeftConfig peft_;
  KeyIndex index_;
  double strength_;
  at::Device device_;
  std::map<std::pair<std::string, std::string>, std::string> keys_;  ///< by their stems and usual suffixes
  std::map<LinearSite*, Found> layers_;
  std::map<WeightState*, Tensor> offsets_;
  std::vector<std::string> left_;
  bool has_warned_ = false;
};

}  // namespace

void attach_file(const OpenedModel& opened, const fs::path& file, double strength, at::Device device) {
  watch_same_file(file);
  AdapterFile(opened, file, strength, device).attach();
}

}  // namespace gesso
