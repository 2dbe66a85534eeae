#include <set>

#include "conformance/checks.h"
#include "conformance/gradients.h"
#include "conformance/rehearsal.h"
#include "model/layouts.h"
#include "model/weight_files.h"
#include "util/text.h"

namespace gesso::conformance {
namespace {

const Json adapted = Json::object();  // with the default kind
const Json all_weights{{"adapter.name", no_adapter}};

void require_classes(const Config& config) {
  const Family& family = *config.family.component;
  const OpenedModel opened = open_model(config);
  std::set<std::string> found;
  for (const auto& block : opened.network(Role::denoiser).blocks) found.insert(block->class_name);
  std::vector<std::string> declared = family.wrap_classes();
  if (declared.empty()) fail("It wraps no class, so FSDP would gather the whole model at once.");
  for (const auto& [name, reason] : family.exclusions()) {
    if (reason.empty()) fail("The exclusion of ", name, " has no reason.");
    if (std::ranges::count(declared, name) > 0) fail(name, " is both wrapped and excluded.");
    declared.push_back(name);
  }
  for (const std::string& name : declared) {
    if (!found.contains(name))
      fail("The denoiser has no block of the class ", name, ". It has: ", join({found.begin(), found.end()}), ".");
  }
}

void run_bodies_twice(const OpenedModel& opened) {
  for (const auto& network : opened.networks()) {
    for (const auto& block : network->blocks) {
      block->body = [body = block->body, path = block->path](const Tensors& inputs) {
        Tensors before;
        for (const Tensor& input : inputs) before.push_back(input.defined() ? input.clone() : input);
        const Tensors first = body(inputs);
        for (size_t i = 0; i < inputs.size(); ++i) {
          if (inputs[i].defined() && !inputs[i].equal(before[i])) fail(path, " changes its input ", i, ".");
        }
        Tensors second = body(inputs);
        for (size_t i = 0; i < first.size(); ++i)
          require_close(concat("The second run of ", path), second.at(i), first[i], rounding);
        return second;
      };
    }
  }
}

void require_samples(const Rehearsal& rehearsal) {
  const Size size = rehearsal.plan().data.prompts.at(0).size;
  for (const std::string& sampler : rehearsal.opened().info().samplers) {
    const Tensor pixels = rehearsal.image(sampler);
    if (pixels.sizes() != at::IntArrayRef{1, 3, size.height, size.width} || !pixels.isfinite().all().item<bool>())
      fail(sampler, " should give finite pixels of ", size, ", and gives ", pixels.sizes(), " with a sum of ",
           pixels.sum().item<double>(), ".");
  }
}

void require_original_layout_loads(Miniature& miniature) {
  const OpenedModel opened = open_model(miniature.config(adapted));
  const auto values = [](const Network& network, const StoredTensors& stored) {
    TensorMap all;
    for (const auto& [name, tensor] : open_weights(network, stored)) all[name] = tensor.value();
    return all;
  };
  for (const auto& network : opened.networks()) {
    const TensorMap declared = values(*network, opened.source().weights(network->spec));
    const fs::path file = miniature.unused("original") += ".safetensors";
    write_safetensors(file, to_original(*network, lazily(declared)));
    require_close(network->spec.folder, joined(values(*network, read_headers({file}))), joined(declared), 0);
  }
}

}  // namespace

void check_family(Suite& suite, const std::string& name) {
  std::optional<Miniature> made;
  const bool opens = suite.check("it recognises its miniature, and plans for it", [&] {
    const Config config = made.emplace(suite, name).config(adapted);
    if (!config.family.component->recognises(ModelSource(config.model, {}))) fail("`recognises` says no.");
    make_plan(config, open_model(config));
  });
  if (!opens) return;
  Miniature& miniature = *made;
  const Json sampling = with(miniature.plain(), {{"sample.prompts", {"a dog"}}});

  suite.check("its wrap classes and exclusions exist", [&] { require_classes(miniature.config(adapted)); });
  suite.check("bodies can run twice", [&] {
    const Rehearsal twice(miniature.config(with(sampling, {{"cache.dir", miniature.unused("cache")}})),
                          run_bodies_twice);
    twice.image(twice.opened().info().samplers.at(0));
  });
  suite.check("each sampler draws", [&] { require_samples(Rehearsal(miniature.config(sampling))); });
  check_gradients(suite, miniature, adapted, "an adapter's");
  if (check_gradients(suite, miniature, all_weights, "all weights'")) check_two_ranks(suite, miniature, all_weights);
  suite.check("exported adapters load back",
              [&] { require_exports_load(miniature, with(adapted, miniature.plain()), "adapter.init_from"); });
  suite.check("an exported model loads back",
              [&] { require_exports_load(miniature, with(all_weights, miniature.plain()), "model.path"); });
  suite.check("the original layout loads back", [&] { require_original_layout_loads(miniature); });
}

}  // namespace gesso::conformance
