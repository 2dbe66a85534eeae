#include "train/learner.h"

#include <c10/util/ScopeExit.h>

#include "adapters/attach.h"
#include "memory/quantized_file.h"
#include "memory/transfer.h"

namespace gesso {
namespace {

void add_trained(const Network& network, std::vector<Trained>& all) {
  const auto add = [&](const std::string& name, const Tensor& value, const Tensor& leaf) {
    all.push_back({.name = concat(network.spec.folder, ".", name),
                   .value = value.detach(),
                   .leaf = leaf,
                   .in_text_encoder = network.spec.role != Role::denoiser,
                   .value_on_host = !value.is_same(leaf)});
  };
  for (const auto& weight : network.weights) {
    if (weight->leaf.defined()) add(weight->stored[0].name, weight->value, weight->leaf);
  }
  for (const auto& layer : network.linears) {
    if (!layer->adapter) continue;
    for (const auto& [name, tensor] : layer->adapter->tensors())
      add(concat(layer->parts[0].name, ".", name), tensor, tensor.requires_grad_());
  }
}

std::function<Tensor()> park_on_host(const Tensor& input) {
  return [parked = to_host(input), device = input.device()] { return to_device(parked, device); };
}

}  // namespace

Learner::Learner(const Plan& plan, const Pipeline& pipeline, at::Device device)
    : plan_(plan), pipeline_(pipeline), dropout_{.share = plan.config.adapter ? plan.config.adapter->dropout : 0} {
  const Config& config = plan.config;
  std::vector<Network*> networks{&pipeline.network(Role::denoiser)};
  for (const TextEncoder* encoder : pipeline.model().text_encoders()) {
    if (is_trained(*encoder, config)) networks.push_back(&pipeline.network(*encoder));
  }
  if (config.train_text_encoders && networks.size() == 1) {
    fail("adapter.text_encoders is true, but ", pipeline.info().name,
         " has no text encoder that can be trained. Remove it.");
  }
  detach_adapters(pipeline);  // those of a learner that ran out of memory while it was being made
  for (Network* network : networks) load(*network, device);
  if (config.adapter) attach_adapters(pipeline, networks, *config.adapter, dropout_, config.train.seed, device);
  release_weights();

  std::vector<Trained> trained;
  for (const Network* network : networks) add_trained(*network, trained);
  updater_.emplace(
      config, std::move(trained),
      Updater::Setup{
          .device = device, .on_host = plan.levers.optimizer_on_host, .fixed_gradients = plan.traits.fixes_addresses});
  if (!device.is_meta()) runner_ = plan.strategy.component->pass_runner(plan.platform(), plan.strategy.options);
}

Learner::~Learner() { detach_adapters(pipeline_); }

// Text encoders are small beside a denoiser. They stay on the device as they are, and are recomputed if all of it is.
void Learner::load(Network& network, at::Device device) {
  const Levers& levers = plan_.levers;
  const Network& denoiser = pipeline_.network(Role::denoiser);
  const bool is_denoiser = &network == &denoiser;
  loaded_.emplace_back(
      pipeline_, network,
      Placement{
          .compute = at::device(device).dtype(plan_.type),
          .trained_type = plan_.config.adapter ? std::nullopt : std::optional(type_named(plan_.config.train.weights)),
          .format = is_denoiser ? format_named(levers.quantize) : Format::plain,
          .cache_folder = plan_.config.cache_dir,
          .streamed = is_denoiser ? levers.streamed : 0,
          .mapped = levers.mapped,
          .channels_last = plan_.traits.channels_last});
  for (int64_t i = 0; i < std::ssize(network.blocks); ++i) {
    network.blocks[i]->recompute =
        is_denoiser ? i < levers.recomputed : levers.recomputed == std::ssize(denoiser.blocks);
    network.blocks[i]->park = levers.inputs_on_host ? park_on_host : nullptr;
  }
}

void Learner::release_weights() const {
  for (const Loaded& loaded : loaded_) loaded.release();
}

void Learner::with_weights(Weights which, const std::function<void()>& use) const {
  release_weights();
  updater_->with_weights(which, use);
  release_weights();
}

Tensor Learner::run_pass(TensorMap inputs) {
  const Tensor factor = inputs.extract("factor").mapped();
  const Batch batch = Batch::from_flat(std::move(inputs));
  if (dropout_.share > 0) dropout_.seeds = batch.seeds;
  const auto end_dropout = c10::make_scope_exit([&] { dropout_.seeds.reset(); });
  const Tensor loss = predict(pipeline_.model(), batch, plan_.config.objective.loss).loss;
  (loss * factor).backward();
  release_weights();
  return loss.detach();
}

Tensor Learner::accumulate(const Batch& batch, double factor, PassKind kind) {
  TensorMap inputs = batch.flat();
  inputs["factor"] = at::full({}, factor, batch.latents.options());
  return runner_ ? runner_->run([&](const TensorMap& given) { return run_pass(given); }, inputs, kind.frequent)
                 : run_pass(inputs);
}

}  // namespace gesso
