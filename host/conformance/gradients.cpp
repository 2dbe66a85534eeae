#include "conformance/gradients.h"

#include <fcntl.h>
#include <sys/wait.h>

#include "conformance/rehearsal.h"
#include "files/child.h"
#include "util/text.h"

namespace gesso::conformance {
namespace {

/// Enough to tell a gradient that is coarse from one that is wrong.
constexpr double coarse = 0.2;

/// Real processes, because ranks that disagree on their collectives hang.
void require_same_on_two_ranks(const Suite& suite, Miniature& miniature, const Json& settings) {
  const fs::path run = miniature.unused("run");
  std::vector<std::string> words{"train", miniature.config_file(), "--nproc", "2"};
  const Json all = with(settings, {{"distributed.strategy", "fsdp"}, {"distributed.timeout", 60}, {"output.dir", run}});
  for (const auto& [key, value] : all.items())
    words.insert(words.end(), {"--set", concat(key, "=", toml_value(value))});
  for (const Plugin& plugin : suite.catalog().plugins()) {
    if (plugin.loaded) words.insert(words.end(), {"--plugin", plugin.file});
  }
  const Descriptor printed(miniature.unused("printed"), O_WRONLY | O_CREAT);
  int status = 0;
  waitpid(start_gesso(words, printed, printed), &status, 0);
  if (status != 0)
    fail("gesso train ended with status ", exit_status(status), ". ", last_error(tail_of(printed.path(), 1 << 20)));
  const double norm = Json::parse(tail_of(run / "metrics.jsonl", 1 << 20)).at("grad_norm");
  const Tensor gradients = joined(Rehearsal(miniature.config(with(settings, miniature.plain()))).gradients());
  require_close("The gradients' norm", at::scalar_tensor(norm), gradients.norm().cpu(), rounding);
}

}  // namespace

bool check_gradients(Suite& suite, Miniature& miniature, const Json& settings, const std::string& whose) {
  bool frozen = false;
  const auto gradients = [&](const Json& more) {
    Rehearsal rehearsal(miniature.config(with(settings, more)));
    frozen = rehearsal.plan().config.is_frozen(Role::denoiser);
    return joined((frozen ? rehearsal.disturb() : rehearsal).gradients());
  };
  Tensor plain;
  const bool found = suite.check(whose + " gradients are finite", [&] {
    plain = gradients(miniature.plain());
    if (const auto norm = plain.norm().item<double>(); !std::isfinite(norm) || norm == 0)
      fail("Their norm is ", norm, ".");
  });
  if (!found) return false;

  const auto compare = [&](const std::string& claim, const Json& more, double limit) {
    suite.check(concat(whose, " gradients are ", claim),
                [&] { require_close("With " + to_text(more), gradients(more), plain, limit); });
  };
  compare("the same with fast kernels, an image at a time", {{"memory.pass_size", 1}}, rounding);
  compare("the same with gradient checkpointing", {{"memory.recompute", "all"}, {"memory.offload_inputs", true}},
          rounding);
  compare("the same with selective gradient checkpointing", {{"memory.recompute", "selective"}}, rounding);
  compare("the same with block swap", {{"memory.stream", "all"}, {"memory.recompute", "none"}}, rounding);
  if (frozen) {
    const Device& device = suite.device();
    const std::string half = device.get().is_cuda() ? name_of(device.compute_type({})) : "bf16";
    compare("close on 8-bit weights in " + half, {{"memory.quantize", "int8"}, {"train.precision", half}}, coarse);
  }
  return true;
}

void check_two_ranks(Suite& suite, Miniature& miniature, const Json& settings) {
  const std::string claim = "two ranks under FSDP agree with one";
  if (suite.device().get().is_cuda() && gpu_count() < 2)
    return Suite::skip(claim, "there is one GPU; try --device cpu");
  suite.check(claim, [&] { require_same_on_two_ranks(suite, miniature, settings); });
}

void require_exports_load(Miniature& miniature, const Json& settings, const std::string& key) {
  const auto [expected, exports] = [&] {
    Rehearsal trained(miniature.config(settings));
    trained.disturb();
    const Chosen<AdapterKind>& kind = trained.plan().config.adapter.kind;
    std::vector<fs::path> paths = trained.write_exports();
    // A form of the kind's own is for diffusers alone.
    if (kind.component != nullptr && kind.component->traits(kind.options).has_diffusers_form) paths.resize(1);
    return std::pair(trained.prediction(), paths);
  }();
  for (const fs::path& path : exports) {
    Rehearsal loaded(miniature.config(with(settings, {{key, path}})));
    require_close("The prediction from " + path.string(), loaded.prediction(), expected, rounding);
  }
}

}  // namespace gesso::conformance
