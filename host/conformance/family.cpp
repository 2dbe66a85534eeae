#include <fcntl.h>
#include <sys/wait.h>

#include <set>

#include "conformance/checks.h"
#include "conformance/miniature.h"
#include "conformance/rehearsal.h"
#include "files/child.h"
#include "model/layouts.h"
#include "model/weight_files.h"
#include "util/text.h"

namespace gesso::conformance {
namespace {

const Json lora{{"adapter.name", "lora"}};
const Json all_weights{{"adapter.name", "none"}};

/// Enough to tell a gradient that is coarse from one that is wrong.
constexpr double coarse = 0.2;

void require_classes(const Config& config) {
  const Family& family = *config.family.component;
  const OpenedModel opened(config);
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
  const Size size = rehearsal.plan().samples.at(0).size;
  for (const std::string& sampler : rehearsal.opened().info().samplers) {
    const Tensor pixels = rehearsal.image(sampler);
    if (pixels.sizes() != at::IntArrayRef{1, 3, size.height, size.width} || !pixels.isfinite().all().item<bool>())
      fail(sampler, " should give finite pixels of ", size, ", and gives ", pixels.sizes(), " with a sum of ",
           pixels.sum().item<double>(), ".");
  }
}

/// `key` is the setting that takes an export.
void require_exports_load(Miniature& miniature, const Json& settings, const std::string& key) {
  const auto [expected, exports] = [&] {
    Rehearsal trained(miniature.config(settings));
    trained.disturb();
    return std::pair(trained.prediction(), trained.write_exports());
  }();
  for (const fs::path& path : exports) {
    const Rehearsal loaded(miniature.config(with(settings, {{key, path}})));
    require_close("The prediction from " + path.string(), loaded.prediction(), expected, rounding);
  }
}

void require_original_layout_loads(Miniature& miniature) {
  const OpenedModel opened(miniature.config(lora));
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

/// Real processes, because ranks that disagree on their collectives hang.
void require_same_on_two_ranks(const Suite& suite, Miniature& miniature, const Tensor& gradients) {
  const fs::path run = miniature.unused("run");
  std::vector<std::string> words{"train", miniature.config_file(), "--nproc", "2"};
  for (const char* setting : {"adapter.name=none", "distributed.strategy=fsdp", "distributed.timeout=60"})
    words.insert(words.end(), {"--set", setting});
  words.insert(words.end(), {"--set", "output.dir=" + toml_value(run)});
  for (const Plugin& plugin : suite.catalog().plugins()) {
    if (plugin.loaded) words.insert(words.end(), {"--plugin", plugin.file});
  }
  const Descriptor printed(miniature.unused("printed"), O_WRONLY | O_CREAT);
  int status = 0;
  waitpid(start_gesso(words, printed, printed), &status, 0);
  if (status != 0)
    fail("gesso train ended with status ", exit_status(status), ". ", last_error(tail_of(printed.path(), 1 << 20)));
  const double norm = Json::parse(tail_of(run / "metrics.jsonl", 1 << 20)).at("grad_norm");
  require_close("The gradients' norm", at::scalar_tensor(norm), gradients.norm().cpu(), rounding);
}

/// Returns the plain gradients, or nothing.
Tensor check_policies(Suite& suite, Miniature& miniature, const Json& trained) {
  const bool adapter = trained == lora;
  const auto gradients = [&](const Json& settings) {
    Rehearsal rehearsal(miniature.config(with(trained, settings)));
    return (adapter ? rehearsal.disturb() : rehearsal).gradients();
  };
  const std::string whose = adapter ? "a LoRA's gradients are " : "all weights' gradients are ";
  Tensor plain;
  const bool found = suite.check(whose + "finite", [&] {
    plain = gradients(miniature.plain());
    if (const auto norm = plain.norm().item<double>(); !std::isfinite(norm) || norm == 0)
      fail("Their norm is ", norm, ".");
  });
  if (!found) return {};

  const auto compare = [&](const std::string& claim, const Json& settings, double limit) {
    suite.check(whose + claim, [&] { require_close("With " + to_text(settings), gradients(settings), plain, limit); });
  };
  compare("the same with fast kernels, an image at a time", {{"memory.pass_size", 1}}, rounding);
  compare("the same when recomputed", {{"memory.recompute", "all"}, {"memory.offload_inputs", true}}, rounding);
  compare("the same when streamed", {{"memory.stream", "all"}, {"memory.recompute", "none"}}, rounding);
  if (adapter) {
    const Device& device = suite.device();
    const std::string half = device.get().is_cuda() ? name_of(device.compute_type({})) : "bf16";
    compare("close on 8-bit weights in " + half, {{"memory.quantize", "int8"}, {"train.precision", half}}, coarse);
  }
  return plain;
}

}  // namespace

void check_family(Suite& suite, const std::string& name) {
  std::optional<Miniature> made;
  const bool opens = suite.check("it recognises its miniature, and plans for it", [&] {
    const Config config = made.emplace(suite, name).config(lora);
    if (!config.family.component->recognises(ModelSource(config.model, {}))) fail("`recognises` says no.");
    make_plan(config, OpenedModel(config));
  });
  if (!opens) return;
  Miniature& miniature = *made;
  const Json sampling = with(miniature.plain(), {{"sample.prompts", {"a dog"}}});

  suite.check("its wrap classes and exclusions exist", [&] { require_classes(miniature.config(lora)); });
  suite.check("bodies can run twice", [&] {
    const Rehearsal twice(miniature.config(with(sampling, {{"cache.dir", miniature.unused("cache")}})),
                          run_bodies_twice);
    twice.image(twice.opened().info().samplers.at(0));
  });
  suite.check("each sampler draws", [&] { require_samples(Rehearsal(miniature.config(sampling))); });
  check_policies(suite, miniature, lora);
  const Tensor gradients = check_policies(suite, miniature, all_weights);

  const std::string sharded = "two ranks under FSDP agree with one";
  if (suite.device().get().is_cuda() && gpu_count() < 2) {
    Suite::skip(sharded, "there is one GPU; try --device cpu");
  } else if (gradients.defined()) {
    suite.check(sharded, [&] { require_same_on_two_ranks(suite, miniature, gradients); });
  }
  suite.check("exported LoRAs load back",
              [&] { require_exports_load(miniature, with(lora, miniature.plain()), "adapter.init_from"); });
  suite.check("an exported model loads back",
              [&] { require_exports_load(miniature, with(all_weights, miniature.plain()), "model.path"); });
  suite.check("the original layout loads back", [&] { require_original_layout_loads(miniature); });
}

}  // namespace gesso::conformance
