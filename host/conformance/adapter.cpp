#include "config/components.h"
#include "conformance/checks.h"
#include "conformance/gradients.h"
#include "conformance/rehearsal.h"

namespace gesso::conformance {
namespace {

void require_gradient_for_each_tensor(Rehearsal& rehearsal) {
  // Some layers of a miniature lead nowhere, so one layer's is enough for each name.
  std::map<std::string, bool> reached;
  for (const auto& [name, gradient] : rehearsal.disturb().gradients())
    reached[name.substr(name.rfind('.') + 1)] |= gradient.any().item<bool>();
  for (const auto& [name, has_gradient] : reached) {
    if (!has_gradient) fail("No layer's ", name, " gets one.");
  }
}

/// On the denoiser's first adapted layer.
void require_traits_and_strength(Rehearsal& rehearsal) {
  const at::NoGradGuard no_grad;
  const Chosen<AdapterKind>& kind = rehearsal.disturb().plan().config.adapter.kind;
  const AdapterTraits traits = kind.component->traits(kind.options);
  const auto& layers = rehearsal.opened().network(Role::denoiser).linears;
  const LinearSite& layer = **std::ranges::find_if(layers, [](const auto& one) { return one->adapter != nullptr; });
  const LayerAdapter& adapter = adapter_on(layer)->own();
  const Tensor x = at::randn({2, 3, layer.in}).to(rehearsal.plan().execution.device.get());
  const ops::Linear base{.x = x, .weight = layer.weight, .bias = layer.bias};
  const Tensor plain = ops::run(base);
  const Tensor whole = adapter.apply(base, 1, {});
  require_close("The change at strength -2", adapter.apply(base, -2, {}) - plain, -2 * (whole - plain), 10 * rounding);

  if (const auto update = adapter.low_rank()) {
    require_close("The output by `low_rank`", plain + at::linear(x, update->up.mm(update->down)) * update->scale, whole,
                  rounding);
  } else if (traits.is_low_rank) {
    fail("Its traits say that it is of low rank, but it has no `low_rank`.");
  }
  const auto drop_all = [](const Tensor& features) { return at::zeros_like(features); };
  if (traits.takes_dropout && adapter.apply(base, 1, drop_all).equal(whole))
    fail("Its traits say that it takes dropout, but that changes nothing.");
}

}  // namespace

void check_adapter(Suite& suite, const std::string& name) {
  const auto& kind = dynamic_cast<const AdapterKind&>(suite.catalog().get(kind::adapter, name));
  const AdapterTraits traits = kind.traits(default_options(kind, "adapter"));
  if (traits.is_side_network) return Suite::skip("the checks that train", "it stands for a network of the families'");
  on_any_miniature(suite, [&](Miniature& miniature) {
    Json settings{{"adapter.name", name}};
    if (!traits.default_targets.empty()) settings["adapter.text_encoders"] = false;
    const Json plain = with(settings, miniature.plain());
    suite.check("a fresh one changes nothing", [&] {
      const Tensor base = Rehearsal(miniature.config(with(plain, {{"adapter.name", no_adapter}}))).prediction();
      require_close("The prediction", Rehearsal(miniature.config(plain)).prediction(), base, rounding);
    });
    for (const auto& [claim, require] :
         {std::pair("each of its tensors gets a gradient", &require_gradient_for_each_tensor),
          {"it follows the strength, and its traits", &require_traits_and_strength}}) {
      suite.check(claim, [&, test = require] {
        Rehearsal rehearsal(miniature.config(plain));
        test(rehearsal);
      });
    }
    if (check_gradients(suite, miniature, settings, "its")) check_two_ranks(suite, miniature, settings);
    suite.check("its exports load back", [&] { require_exports_load(miniature, plain, "adapter.init_from"); });
  });
}

}  // namespace gesso::conformance
