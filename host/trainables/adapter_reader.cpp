#include "trainables/adapter_reader.h"

#include <gesso/log.h>

#include "config/components.h"
#include "config/schema.h"
#include "files/changes.h"
#include "files/safetensors.h"
#include "trainables/adapter_keys.h"
#include "trainables/peft_config.h"
#include "util/text.h"

namespace gesso {
namespace {

/// With those of changes to whole weights, which the host reads itself.
std::map<std::string, std::string> suffixes_of(const AdapterKinds& kinds) {
  std::map<std::string, std::string> all{
      {"alpha", "alpha"}, {"diff", "diff"}, {"w_norm", "diff"}, {"diff_b", "diff_b"}, {"b_norm", "diff_b"}};
  for (const auto& [name, kind] : kinds) all.merge(kind->suffixes());
  return all;
}

/// The rows of the update that these tensors give, or 0 if they do not say.
int64_t rows_in(const TensorMap& tensors, const AdapterKinds& kinds) {
  int64_t rows = 0;
  for (const auto& [name, kind] : kinds) rows = std::max(rows, kind->rows_in(tensors));
  for (const auto& [suffix, tensor] : tensors) {
    if ((suffix == "diff" || suffix == "diff_b") && tensor.dim() > 0) rows = std::max(rows, tensor.size(0));
  }
  return rows;
}

class AdapterFile {
 public:
  AdapterFile(const OpenedModel& opened, const fs::path& path, const AdapterKinds& kinds, const AdapterUse& use)
      : model_(opened.info().name),
        path_(path),
        file_(path),
        peft_(path, file_.metadata()),
        index_(opened),
        kinds_(kinds),
        use_(use) {}

  void attach() {
    std::map<std::string, std::string> stems;  // diffusers' export in kohya's form spells one stem in two ways
    std::map<std::string, TensorMap> by_stem;
    const auto suffixes = suffixes_of(kinds_);
    for (const auto& [key, tensor] : file_.tensors()) {
      if (is_passed_over(key)) continue;
      const auto [spelled, suffix] = split_key(key, suffixes);
      if (suffix.empty()) refuse_if_known(key);
      const std::string& stem = stems.try_emplace(underscored(spelled), spelled).first->second;
      if (suffix.empty() || !by_stem[stem].emplace(suffix, values_of(key, suffix, tensor)).second) left_.push_back(key);
      keys_[{stem, suffix}] = key;
    }
    for (auto& [stem, tensors] : by_stem) {
      if (const auto bias = tensors.extract("diff_b")) place(stem, "bias", {{"diff_b", bias.mapped()}});
      if (!tensors.empty()) place(stem, "weight", tensors);
    }
    for (const auto& [layer, found] : layers_) attach_to(*layer, found);
    for (const auto& [weight, offset] : offsets_)
      weight->offset = weight->offset.defined() ? weight->offset + offset.to(use_.device) : offset.to(use_.device);
    if (!left_.empty()) {
      fail(path_, " has ", counted(std::ssize(left_), "tensor"), " that no layer of ", model_, " takes (",
           join_some(left_, 3), "). ", way_out(), " that was made for this model.");
    }
    if (layers_.empty()) fail(path_, " has no adapter for any layer. Check that it is the right file.");
  }

 private:
  struct Found {
    const Network* network = nullptr;
    std::map<int64_t, std::pair<std::string, StoredUpdate>> updates;  ///< with their stems, by their first rows
  };

  std::string way_out() const {
    std::vector<std::string> names;
    names.reserve(kinds_.size());
    for (const auto& [name, kind] : kinds_) names.push_back(name);
    return concat("Use an adapter of a kind that a plugin reads (", join(names), ")");
  }

  [[noreturn]] void refuse(const std::string& what, const std::string& key) const {
    fail(path_, " is ", what, " (see ", key, "), which Gesso does not read. ", way_out(), ".");
  }

  void refuse_if_known(const std::string& key) const {
    for (const auto& [marker, what] : known_components().at("unread_keys").items()) {
      if (key.find(marker) != std::string::npos) refuse(what, key);
    }
  }

  bool is_passed_over(const std::string& key) {
    if (!key.starts_with("bundle_emb.")) return false;
    if (!std::exchange(has_warned_, true) && !use_.device.is_meta())
      log::warn(
          concat(path_, " also holds an embedding (", key, "), which is not used. Its word is read as plain text."));
    return true;
  }

  /// Filters become matrices. Some trainers save a linear layer's as 1x1 convolutions too.
  Tensor values_of(const std::string& key, const std::string& suffix, const Tensor& stored) const {
    Tensor values = (stored.dim() == 4 ? stored.flatten(1) : stored).to(at::kFloat, false, /*copy=*/true);
    if (suffix != "alpha" && !std::isfinite(values.sum().item<double>()))
      fail(path_, ": ", key, " holds NaN or infinity. The file is damaged, or its training failed. Use another.");
    return values;
  }

  void place(const std::string& stem, const std::string& tensor, const TensorMap& tensors) {
    const std::vector<KeyPlace> places = index_.find(stem, tensor);
    if (places.empty()) return index_.is_dropped(stem) ? void() : leave(stem, tensors);
    const auto fitting =
        std::ranges::find(places, rows_in(tensors, kinds_), [](const KeyPlace& one) { return one.rows.count; });
    const KeyPlace& place = fitting != places.end() ? *fitting : places[0];
    if (use_.control != nullptr && (place.layer == nullptr || place.network->spec.role != Role::denoiser)) {
      fail("adapter.helper (", path_, ") changes ", stem,
           ", but a helper may adapt only the denoiser's linear layers and convolutions. Use another.");
    }
    if (place.layer != nullptr ? place.layer->unused : place.weight->is_buffer) return;

    StoredUpdate update{.tensors = tensors, .name = concat(path_, ": ", stem), .rows = place.rows};
    peft_.apply(update, stem, place.network->spec.folder);
    if (place.layer == nullptr) return add_offset(place, stem, update);
    update.as_exported = place.rows.count == place.layer->out && stem == kohya_key(*place.network, *place.layer);
    Found& found = layers_[place.layer];
    found.network = place.network;
    for (const auto& [first, other] : found.updates) {
      if (first < place.rows.first + place.rows.count && place.rows.first < first + other.second.rows.count)
        fail(update.name, " changes the same rows as ", other.first, ". Use a file with one form of keys.");
    }
    found.updates[place.rows.first] = {stem, std::move(update)};
  }

  void leave(const std::string& stem, const TensorMap& tensors) {
    for (const auto& [suffix, tensor] : tensors) left_.push_back(keys_.at({stem, suffix}));
  }

  /// For a bias, a norm or an embedding, which ComfyUI's extraction and LyCORIS's train_norm change.
  void add_offset(const KeyPlace& place, const std::string& stem, const StoredUpdate& stored) {
    for (const auto& [suffix, tensor] : stored.tensors)
      place.network->offset_sources[keys_.at({stem, suffix})] = tensor;
    Shape shape = place.weight->shape;
    std::vector updates{stored};
    StoredUpdate& update = updates[0];
    Tensor change = update.take(update.tensors.contains("diff") ? "diff" : "diff_b");
    if (!change.defined() && shape.size() == 2) {
      update.rows = {.count = place.rows.count};
      const auto adapter = read({Weight(place.weight), shape[1], update.rows.count, update.rows}, updates, 1);
      if (const auto found = adapter ? adapter->low_rank() : std::nullopt)
        change = found->up.mm(found->down) * found->scale;
    }
    Tensor& offset = offsets_.try_emplace(place.weight.get(), at::zeros(shape)).first->second;
    if (!shape.empty()) shape[0] = place.rows.count;
    if (shape.empty() || !change.defined() || change.sizes() != shape)
      fail(update.name, " does not fit that weight, which is ", at::IntArrayRef(shape),
           ". Use the model that it was made for.");
    offset.narrow(0, place.rows.first, place.rows.count).add_(place.rows.reordered(change), use_.strength);
    update.take("alpha");
    leave(stem, update.tensors);
  }

  /// Null if no kind takes them.
  std::shared_ptr<AttachedAdapter> read(const AdapterSite& site, std::vector<StoredUpdate>& updates,
                                        double strength) const {
    for (const auto& [name, kind] : kinds_) {
      if (site.window && !kind->traits(default_options(*kind, "adapter")).takes_convolutions) continue;
      if (auto own = kind->read(site, updates))
        return std::make_shared<AttachedAdapter>(name, std::move(own), site, strength);
    }
    return nullptr;
  }

  void attach_to(LinearSite& layer, const Found& found) {
    std::vector<StoredUpdate> updates;
    updates.reserve(found.updates.size());
    for (const auto& [first, one] : found.updates) updates.push_back(one.second);
    const auto adapter = read(site_of(*found.network, layer, use_.device), updates, use_.strength);
    if (!adapter && layer.window)
      refuse("an adapter on convolutions of another kind than the plugins have", found.updates.begin()->second.first);
    if (adapter && use_.control != nullptr) adapter->follow(*use_.control);
    if (adapter) use_.to_train ? void(layer.adapter = adapter) : layer.frozen.push_back(adapter);
    for (const StoredUpdate& update : updates) leave(found.updates.at(update.rows.first).first, update.tensors);
  }

  std::string model_, path_;
  Safetensors file_;
  PeftConfig peft_;
  KeyIndex index_;
  const AdapterKinds& kinds_;
  const AdapterUse& use_;
  std::map<std::pair<std::string, std::string>, std::string> keys_;  ///< by their stems and usual suffixes
  std::map<LinearSite*, Found> layers_;
  std::map<WeightState*, Tensor> offsets_;
  std::vector<std::string> left_;
  bool has_warned_ = false;
};

}  // namespace

void attach_file(const OpenedModel& opened, const fs::path& file, const AdapterKinds& kinds, const AdapterUse& use) {
  const at::NoGradGuard no_grad;
  watch_same_file(file);
  AdapterFile(opened, file, kinds, use).attach();
}

}  // namespace gesso
