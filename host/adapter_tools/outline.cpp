#include "adapter_tools/outline.h"

namespace gesso {
namespace {

using Instance = Outline::Instance;

/// A number within a name, between separators.
struct Number {
  size_t start = 0, length = 0;

  std::string in(const std::string& name) const { return name.substr(start, length); }
  std::string replaced(std::string name, const std::string& other) const { return name.replace(start, length, other); }
};

/// No real name is as long or has as many as would make trying them slow.
std::vector<Number> numbers_in(const std::string& name) {
  constexpr size_t most = 8;
  std::vector<Number> numbers;
  for (size_t start = 0, end = 0; start < name.size() && numbers.size() < most; start = end + 1) {
    end = std::min(name.find_first_of("._", start), name.size());
    if (end > start && name.find_first_not_of("0123456789", start) >= end) numbers.push_back({start, end - start});
  }
  return numbers;
}

Original original_of(const Network& network, const std::string& name) {
  return network.spec.original ? network.spec.original(name) : Original{.name = name};
}

std::shared_ptr<Network> network_of(const Network& pattern, const std::vector<Instance>& instances) {
  const NetworkSpec& spec = pattern.spec;
  auto network = std::make_shared<Network>(Network{.spec = {.role = spec.role,
                                                            .folder = spec.folder,
                                                            .adapter_prefix = spec.adapter_prefix,
                                                            .omitted_in_adapters = spec.omitted_in_adapters,
                                                            .known_name = spec.known_name},
                                                   .adapter_paths = pattern.adapter_paths});
  std::map<std::string, Original> originals;
  for (const Instance& instance : instances) {
    if (instance.network != &pattern || originals.contains(instance.weight->stored[0].name)) continue;
    for (const WeightState::InFiles& part : instance.weight->stored) originals[part.name] = instance.original;
    network->weights.push_back(instance.weight);
    if (instance.layer) (instance.layer->window ? network->convolutions : network->linears).push_back(instance.layer);
  }
  network->spec.original = [originals](const std::string& name) { return originals.at(name); };
  return network;
}

/// With the sides that the file has. The parts of a fused matrix keep their shares of its rows.
std::optional<Instance> resized(const KeyPlace& pattern, const AdapterSite& site) {
  const LinearSite* layer = pattern.layer;
  const bool is_matrix = layer != nullptr || pattern.weight->shape.size() == 2;
  if (is_matrix != (site.in > 0)) return std::nullopt;
  const int64_t filter = layer != nullptr && layer->window ? layer->window->size : 1;
  if (layer != nullptr && (site.in % (filter * filter) != 0 || (site.window && site.window->size != filter)))
    return std::nullopt;
  auto weight = std::make_shared<WeightState>(WeightState{.stored = pattern.weight->stored});
  int64_t rows = 0;
  for (WeightState::InFiles& part : weight->stored) {
    if (part.shape.empty() || part.shape[0] * site.out % pattern.rows.count != 0) return std::nullopt;
    rows += part.shape[0] = part.shape[0] * site.out / pattern.rows.count;
    if (layer != nullptr) part.shape[1] = site.in / (filter * filter);
  }
  weight->shape = weight->stored[0].shape;
  weight->shape[0] = rows;
  Instance instance{.network = pattern.network,
                    .weight = weight,
                    .original = original_of(*pattern.network, weight->stored[0].name),
                    .is_exact = weight->shape == pattern.weight->shape,
                    .is_proportional = layer == nullptr || site.out * layer->in == pattern.rows.count * site.in};
  if (layer == nullptr) return instance;
  instance.layer = std::make_shared<LinearSite>(LinearSite{.parts = layer->parts,
                                                           .in = site.in,
                                                           .out = rows,
                                                           .window = layer->window,
                                                           .weight = Weight(weight),
                                                           .weight_state = weight});
  for (size_t i = 0; i < layer->parts.size(); ++i) instance.layer->parts[i].features = weight->stored[i].shape[0];
  return instance;
}

/// The same weight in another block. Nothing if the layouts do not carry that number over as it is.
std::optional<Instance> renumbered(Instance instance, const Number& place, const std::string& number) {
  const std::string mark = "987654321";
  const std::string& name = instance.weight->stored[0].name;
  const std::string marked = original_of(*instance.network, place.replaced(name, mark)).name;
  const Number there{marked.find(mark), mark.size()};
  if (there.start == std::string::npos || there.replaced(marked, place.in(name)) != instance.original.name)
    return std::nullopt;
  const std::string shared = name.substr(0, place.start + place.length);
  if (!std::ranges::all_of(instance.weight->stored, [&](const auto& part) { return part.name.starts_with(shared); }))
    return std::nullopt;
  instance.original.name = there.replaced(marked, number);
  instance.is_exact = false;
  instance.weight = std::make_shared<WeightState>(*instance.weight);
  for (WeightState::InFiles& part : instance.weight->stored) part.name = place.replaced(part.name, number);
  if (!instance.layer) return instance;
  instance.layer = std::make_shared<LinearSite>(*instance.layer);
  instance.layer->weight_state = instance.weight;
  instance.layer->weight = Weight(instance.weight);
  for (Linear::Part& part : instance.layer->parts) part.name = place.replaced(part.name, number);
  return instance;
}

/// A pattern that was found for the entry with `theirs` in place of its own `number`, under the entry's name.
std::optional<Instance> as_named(const Instance& found, const AdapterFile::Entry& entry, const std::string& theirs,
                                 const std::string& number) {
  const std::string& name = found.weight->stored[0].name;
  for (const Number& place : numbers_in(name)) {
    auto moved = place.in(name) == theirs ? renumbered(found, place, number) : std::nullopt;
    if (moved && !KeyIndex({network_of(*found.network, {*moved})}).find(entry.stem, entry.tensor()).empty())
      return moved;
  }
  return std::nullopt;
}

class NoValues final : public Residence {
 public:
  Stored fetch(const WeightState& weight) override { return {whole_value(weight)}; }
  Tensor whole_value(const WeightState& weight) override {
    fail("This kind of adapter is converted with the weights of the model that it was made for, such as ",
         weight.stored[0].name, ". Add --model.");
  }
};

}  // namespace

Outline::Outline(std::string family, std::string release, Skeleton patterns)
    : family_(std::move(family)),
      release_(std::move(release)),
      patterns_(std::move(patterns)),
      index_(patterns_.networks),
      block_numbers_{"0"} {
  std::map<std::string, std::string> last;
  for (const auto& network : patterns_.networks) {
    for (const auto& block : network->blocks) {
      const std::vector<Number> numbers = numbers_in(block->path);
      if (network->spec.role == Role::denoiser && !numbers.empty())
        last[block->path.substr(0, numbers.back().start)] = numbers.back().in(block->path);
    }
  }
  for (const auto& [run, number] : last) block_numbers_.insert(number);
}

int64_t Outline::weights() const {
  int64_t count = 0;
  for (const auto& network : patterns_.networks) count += std::ssize(network->weights);
  return count;
}

// A last block may have a layer of the same name as the others', in another shape and order. The sides tell them apart.
std::optional<Instance> Outline::instance_of(const Survey::Layer& layer) const {
  const AdapterFile::Entry& entry = *layer.entry;
  std::optional<Instance> best;
  const auto consider = [&](const std::string& stem, const std::string& theirs, const std::string& own) {
    for (const KeyPlace& pattern : index_.find(stem, entry.tensor())) {
      auto found = resized(pattern, layer.site);
      if (found && best && (best->is_proportional || !found->is_proportional)) continue;
      if (found && theirs != own) found = as_named(*found, entry, theirs, own);
      if (found) best = std::move(found);
    }
  };
  consider(entry.stem, "", "");
  for (const Number& place : numbers_in(entry.stem)) {
    for (const std::string& theirs : block_numbers_) {
      if (best && (best->is_proportional || best->network->spec.role != Role::denoiser)) return best;
      if (theirs != place.in(entry.stem)) consider(place.replaced(entry.stem, theirs), theirs, place.in(entry.stem));
    }
  }
  return best;
}

std::optional<Outline::Fit> Outline::fit(const Survey& survey) const {
  Fit fit;
  for (const Survey::Layer& layer : survey.layers()) {
    if (!layer.fault.empty()) continue;
    const std::optional<Instance> found = instance_of(layer);
    if (!found && !index_.is_dropped(layer.entry->stem)) return std::nullopt;
    if (!found) continue;
    ++fit.by_folder[found->network->spec.folder];
    if (found->network->spec.role != Role::denoiser) continue;
    ++fit.in_denoiser;
    fit.exact += found->is_exact && !release_.empty() ? 1 : 0;
    fit.proportional += found->is_proportional ? 1 : 0;
  }
  return fit.by_folder.empty() ? std::nullopt : std::optional(fit);
}

Skeleton Outline::skeleton_for(const std::vector<const Survey*>& surveys) const {
  std::vector<Instance> instances;
  for (const Survey* survey : surveys) {
    for (const Survey::Layer& layer : survey->layers()) {
      if (auto found = instance_of(layer)) instances.push_back(std::move(*found));
    }
  }
  Skeleton skeleton{.name = family_};
  for (const auto& pattern : patterns_.networks) skeleton.networks.push_back(network_of(*pattern, instances));
  skeleton.use_values(std::make_shared<NoValues>());
  return skeleton;
}

}  // namespace gesso
