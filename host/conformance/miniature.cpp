#include "conformance/miniature.h"

#include "config/components.h"
#include "data/pixels.h"
#include "files/atomic_write.h"
#include "files/safetensors.h"
#include "trainables/trainables.h"

namespace gesso::conformance {
namespace {

/// Of a size that keeps activations near 1. A buffer may be a variance, so it is positive.
Tensor random_weight(const WeightState::InFiles& tensor, bool is_buffer) {
  if (is_buffer) return 0.5 + at::rand(tensor.shape);
  const Tensor values = at::randn(tensor.shape);
  if (values.dim() > 1) return values / std::sqrt(values[0].numel());
  return 0.1 * values + (tensor.name.ends_with("weight") ? 1 : 0);
}

void write_weights(const fs::path& model, const OpenedModel& opened) {
  std::map<std::string, TensorMap> by_folder;
  for (const auto& network : opened.networks()) {
    for (const auto& weight : network->weights) {
      for (const auto& tensor : weight->stored)
        by_folder[network->spec.folder][tensor.name] =
            random_weight(tensor, weight->is_buffer).view(tensor.shape_in_files());
    }
  }
  for (const auto& [folder, tensors] : by_folder)
    write_safetensors(model / folder / "model.safetensors", lazily(tensors));
}

/// In two buckets, with captions of different lengths.
void write_images(const fs::path& folder, int64_t unit) {
  for (int64_t i = 0; const char* caption : {"a cat", "a red boat", "fog", "two old trees"}) {
    const bool wide = i++ % 2 == 0;
    write_png(folder / concat(i, ".png"), 2 * at::rand({1, 3, (wide ? 4 : 6) * unit, (wide ? 8 : 6) * unit}) - 1);
    write_file(folder / concat(i, ".txt"), caption);
  }
}

}  // namespace

Miniature::Miniature(const Suite& suite, const std::string& family)
    : catalog_(suite.catalog()), folder_(suite.folder() / concat(family, "-", suite.checks())) {
  for (const auto& [name, contents] : dynamic_cast<const Family&>(catalog_.get(kind::family, family)).miniature())
    write_file(folder_ / "model" / name, contents);
  Json settings{{"model", {{"path", "model"}, {"family", family}, {"max_tokens", 16}}}};
  const OpenedModel opened = open_model(load_config(Document(config_file(), to_toml(settings)), catalog_, Need::model));
  const int64_t unit = opened.info().size_multiple;
  at::manual_seed(0);
  write_weights(folder_ / "model", opened);
  write_images(folder_ / "pictures", unit);
  write_images(folder_ / "rejected", unit);

  const auto encoders = opened.model().text_encoders();
  settings["adapter"] = {{"text_encoders", std::ranges::any_of(encoders, &TextEncoder::trainable)}};
  settings["data"] = Json::array({{{"path", "pictures"}, {"resolution", 6 * unit}}});
  settings["train"] = {
      {"steps", 1}, {"batch_size", 2}, {"global_batch", 4}, {"device", suite.device_name()}, {"precision", "fp32"}};
  settings["cache"] = {{"dir", "cache"}};
  write_file(config_file(), to_toml(settings));
}

Config Miniature::config(const Json& changes) {
  Document document(config_file());
  const Json all = with({{"output.dir", unused("run")}}, changes);
  for (const auto& [key, value] : all.items()) document.set(key, toml_value(value), "--set");
  return load_config(document, catalog_, Need::training);
}

Json Miniature::plain() const {
  for (const auto& [name, strategy] : strategies_by_priority(catalog_)) {
    if (strategy->priority() == 0) return {{"compile.name", name}};
  }
  fail("No compile strategy runs plain ATen.", catalog_.refusals(kind::compile));
}

void on_any_miniature(Suite& suite, const std::function<void(Miniature&)>& checks,
                      const std::function<bool(Miniature&)>& suits) {
  const auto families = suite.catalog().usable(kind::family);
  for (const auto& entry : families) {
    std::optional<Miniature> miniature;
    bool suited = false;
    const bool made = suite.check(concat("a miniature of ", entry.first, " can be made"), [&] {
      miniature.emplace(suite, entry.first);
      suited = !suits || suits(*miniature);
    });
    if (!made) return;
    if (suited) return checks(*miniature);
  }
  Suite::skip("the checks that train", families.empty() ? "there is no family" : "it suits no family");
}

Json with(Json settings, const Json& more) {
  settings.update(more);
  return settings;
}

}  // namespace gesso::conformance
