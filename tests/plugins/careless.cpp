// An adapter kind and an objective that break the promises of their headers.

#include <gesso/adapter.h>
#include <gesso/objective.h>
#include <gesso/plugin.h>

namespace {

using namespace gesso;

/// It takes no notice of the strength, never uses one of its tensors, and exports another value than it has.
struct Shift final : LayerAdapter {
  explicit Shift(const Tensor& start) : shift(start), idle(start.clone()) {}

  TensorMap tensors() const override { return {{"shift", shift}, {"idle", idle}}; }

  Tensor apply(ops::Linear layer, double /*strength*/, const Dropout& /*dropout*/) const override {
    return ops::run(layer) + shift.to(layer.x.scalar_type());
  }

  std::map<std::string, TensorMap> to_kohya(const AdapterSite& /*site*/) const override {
    return {{"", TensorMap{{"shift", 2 * shift}}}};
  }

  Tensor shift, idle;
};

struct Shifting final : AdapterKind {
  std::string summary() const override { return "Starts away from the base model"; }

  std::vector<Option> options() const override {
    return {{"picky", OptionType::boolean, false, "Whether it takes no layer at all"}};
  }

  AdapterTraits traits(const Options& /*options*/) const override { return {}; }

  std::unique_ptr<LayerAdapter> create(const AdapterSite& site, const Uniform& uniform,
                                       const Options& options) const override {
    return options.get<bool>("picky") ? nullptr : std::make_unique<Shift>(uniform({site.out}, 0.1));
  }

  std::map<std::string, std::string> suffixes() const override { return {{"shift", "shift"}}; }

  std::unique_ptr<LayerAdapter> read(const AdapterSite& site, std::vector<StoredUpdate>& updates) const override {
    const Tensor shift = updates[0].take("shift");
    return shift.defined() ? std::make_unique<Shift>(shift.to(site.device)) : nullptr;
  }
};

struct Careless final : Objective {
  std::string summary() const override { return "Makes the mistake that it is told to"; }

  std::vector<Option> options() const override {
    return {{.name = "mistake",
             .fallback = "mixes",
             .help = "What it does wrong",
             .words = {"mixes", "mean", "idle", "twice", "undeclared", "base", "name", "none"}},
            {"evaluations", OptionType::integer, 0, "What its traits declare"},
            {"copies", OptionType::integer, 1, "Of the batch, in the rows that it predicts for"}};
  }

  ObjectiveTraits traits(const Options& options) const override {
    return {.evaluations = options.get<int64_t>("evaluations")};
  }

  std::map<std::string, double> draw(const Model& model, double position, uint64_t /*seed*/,
                                     const Options& options) const override {
    const auto& mistake = options.get<std::string>("mistake");
    return {{"time", model.noise_level(position).time},
            {mistake == "name" ? "noise" : "count", mistake == "mixes" ? static_cast<double>(++draws) : 0}};
  }

  Tensor loss(ObjectivePass& pass, const Options& options) const override {
    const auto is = [&](const char* mistake) { return options.get<std::string>("mistake") == mistake; };
    const auto copies = options.get<int64_t>("copies");
    const auto copied = [&](const Tensor& x) { return at::cat(Tensors(copies, x)); };
    const Tensor noise = copied(pass.batch().at("noise"));
    const Tensor time = copied(pass.batch().at("time"));
    Conditioning conditioning = pass.conditioning();
    for (auto& [name, tensor] : conditioning) tensor = copied(tensor);

    if (is("idle")) return noise.mean({1, 2, 3});
    if (is("undeclared") || is("base")) pass.evaluate(noise, time, conditioning, is("base") ? 0 : 1);
    if (is("twice")) pass.predict(noise, time, conditioning);
    const Tensor prediction = pass.predict(noise, time, conditioning);
    const Tensor losses = prediction.square().mean({1, 2, 3}).view({copies, -1}).mean(0);
    if (is("mean")) return losses.mean();
    return is("mixes") ? losses * losses.sum() : losses;
  }

  mutable std::atomic<int64_t> draws = 0;
};

}  // namespace

GESSO_PLUGIN("careless", "1.0.0", "adapter:shifting objective:careless") {
  registry.add("shifting", std::make_unique<Shifting>());
  registry.add("careless", std::make_unique<Careless>());
}
