#include "model/side_network.h"

#include <ATen/CPUGeneratorImpl.h>

#include "files/text_file.h"
#include "util/random.h"
#include "util/text.h"

namespace gesso {
namespace {

FileTensor made_by(const Shape& shape, const std::function<Tensor(Tensor)>& fill) {
  return {.shape = shape, .read = [=] { return Stored{fill(at::empty(shape))}; }};
}

}  // namespace

const SideNetworks* side_networks_of(const Family& family) {
  return static_cast<const SideNetworks*>(family.extension(SideNetworks::name));
}

SideRequest request_for(const SideChoice& choice, const Family& family, ModelSource& files) {
  const SideNetworks* sides = side_networks_of(family);
  const std::vector<std::string> kinds = sides != nullptr ? sides->kinds() : std::vector<std::string>();
  if (kinds.empty() || (!choice.kind.empty() && std::ranges::count(kinds, choice.kind) == 0)) {
    fail("The family ", choice.family, " has no ", choice.kind.empty() ? "network for --controlnet" : choice.kind, ". ",
         kinds.empty() ? "Use a model of another family." : concat("It has: ", join(kinds), "."));
  }
  SideRequest request{.kind = choice.kind, .options = choice.options, .scale = choice.scale};
  if (choice.path.empty()) return request;

  if (!fs::exists(choice.path))
    fail(choice.path.string(), " does not exist. Name a diffusers folder or a weight file.");
  const StoredTensors& stored = request.stored.emplace(files.read_header(choice.path));
  request.kind = sides->kind_of(stored);
  if (request.kind.empty() || (!choice.kind.empty() && request.kind != choice.kind)) {
    fail(choice.path.string(), " is not a ", choice.kind.empty() ? join(kinds, " or a ") : choice.kind,
         " of the family ", choice.family, ". Use one that was made for this model.");
  }
  files.locate(side_folder, stored);
  const bool is_in_folder = choice.path.filename().string().starts_with("diffusion_pytorch_model");
  const fs::path config = (is_in_folder ? choice.path.parent_path() : choice.path) / "config.json";
  if (fs::is_regular_file(config)) files.describe(side_config, read_text(config));
  return request;
}

FileTensors starting_tensors(const Network& side, const FileTensors& denoiser, const SideNetworks& family,
                             const std::string& kind, int64_t seed) {
  std::map<std::string, Shape> shapes;
  for (const auto& weight : side.weights) {
    for (const WeightState::InFiles& part : weight->stored) shapes[part.name] = part.shape;
  }
  FileTensors tensors;
  for (const auto& [name, shape] : shapes) {
    const SideNetworks::Start start = family.start(kind, name);
    if (start == SideNetworks::Start::copy) {
      if (!denoiser.contains(name) || denoiser.at(name).shape != shape)
        fail("The ", kind, " starts from the denoiser's ", name, ", which does not fit. Tell the family's author.");
      tensors[name] = denoiser.at(name);
    } else if (start == SideNetworks::Start::zeros) {
      tensors[name] = made_by(shape, [](const Tensor& x) { return x.zero_(); });
    } else {
      const Shape& matrix = shapes.at(name.substr(0, name.rfind('.')) + ".weight");
      const double bound = 1 / std::sqrt(c10::multiply_integers(matrix.begin() + 1, matrix.end()));
      const uint64_t own_seed = Random(seed, Purpose::side_network, std::ssize(tensors)).next();
      tensors[name] = made_by(
          shape, [=](const Tensor& x) { return x.uniform_(-bound, bound, at::detail::createCPUGenerator(own_seed)); });
    }
  }
  return tensors;
}

}  // namespace gesso
