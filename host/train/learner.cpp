#include "train/learner.h"

#include <c10/util/ScopeExit.h>

#include "adapters/attach.h"
#include "memory/quantized_file.h"
#include "memory/transfer.h"

namespace gesso {
namespace {

/// The driver may pin only so much, as under WSL2. Holding this while weights and state take theirs leaves room for the
/// batches and the staging buffers, which every pass uses.
Tensor room_for_passes(const Plan& plan, at::Device device) {
  return device.is_cuda() && keeps_state_on_host(plan) ? host_empty({pinned_for_passes}, at::kByte, device) : Tensor();
}

Dropout dropout_for(const Config& config) {
  const AdapterSettings adapter = config.adapter.value_or(AdapterSettings());
  return {.features = adapter.dropout, .ranks = adapter.rank_dropout, .layers = adapter.module_dropout};
}

}  // namespace

bool keeps_state_on_host(const Plan& plan) {
  return plan.levers.streamed > 0 || plan.levers.optimizer_on_host || plan.config.train.ema_on_host;
}

Learner::Learner(const Plan& plan, const Pipeline& pipeline, at::Device device)
    : plan_(plan),
      pipeline_(pipeline),
      world_(device.is_meta() ? std::make_shared<World>(Place{.ranks = plan.world->place().ranks}) : plan.world),
      mesh_(world_->mesh(plan.sharding.ranks, device)),
      dropout_(dropout_for(plan.config)) {
  const Config& config = plan.config;
  std::vector<Network*> networks{&pipeline.network(Role::denoiser)};
  for (const TextEncoder* encoder : pipeline.model().text_encoders()) {
    if (is_trained(*encoder, config)) networks.push_back(&pipeline.network(*encoder));
  }
  if (config.train_text_encoders && networks.size() == 1) {
    fail("adapter.text_encoders is true, but ", pipeline.info().name,
         " has no text encoder that can be trained. Remove it.");
  }
  const Tensor kept_free = room_for_passes(plan, device);
  detach_adapters(pipeline);  // those of a learner that ran out of memory while it was being made
  const Format format = format_named(plan.levers.quantize);
  world_->together([&] {  // one rank of each machine quantises for all
    if (format != Format::plain && !device.is_meta() && !world_->alone() && world_->place().local_rank == 0)
      open_quantized(pipeline, *networks[0], format, config.cache_dir);
  });
  world_->together([&] {
    for (Network* network : networks) load(*network, device);
  });
  on_demand([&] {
    if (config.adapter) attach_adapters(pipeline, networks, *config.adapter, dropout_, config.train.seed, device);
  });

  Updater::Setup setup{.device = device,
                       .on_host = plan.levers.optimizer_on_host,
                       .fixed_gradients = plan.traits.fixes_addresses,
                       .shards = mesh_.shards};
  if (!world_->alone()) setup.arrived = [this](size_t index) { overlapping_ ? averager_->arrived(index) : void(); };
  world_->together([&] { updater_.emplace(config, list_trained(networks, device), setup); });
  averager_.emplace(*updater_, mesh_);
  if (!device.is_meta()) renew_runner();
}

void Learner::renew_runner() {
  runner_.reset();
  runner_ = plan_.strategy.component->pass_runner(plan_.platform(), plan_.strategy.options);
}

void Learner::limit_adapter_norms() const {
  if (plan_.config.adapter && plan_.config.adapter->max_norm > 0)
    limit_norms(pipeline_, plan_.config.adapter->max_norm);
}

Learner::~Learner() { detach_adapters(pipeline_); }

std::vector<Trained> Learner::list_trained(const std::vector<Network*>& networks, at::Device device) {
  std::vector<Trained> all;
  for (auto loaded = loaded_.begin(); const Network* network : networks) {
    const auto add = [&](const std::string& name, const Tensor& value, const Tensor& leaf) -> Trained& {
      return all.emplace_back(Trained{.name = concat(network->spec.folder, ".", name),
                                      .value = value.detach(),
                                      .leaf = leaf,
                                      .in_text_encoder = network->spec.role != Role::denoiser});
    };
    for (const auto& weight : network->weights) {
      if (!weight->leaf.defined()) continue;
      trained_index_[weight.get()] = all.size();
      Trained& added = add(weight->stored[0].name, weight->value, weight->leaf);
      added.value_on_host = loaded->on_host(*weight);
      if (!sharder_ || weight->residence != sharder_.get()) continue;
      added.shard = rows_of(weight->shape, mesh_.shards.rank(), mesh_.shards.size());
      added.leaf = at::empty({0}, weight->value.options().device(device));
    }
    for (const auto& layer : network->linears) {
      if (!layer->adapter) continue;
      for (const auto& [name, tensor] : layer->adapter->tensors())
        add(concat(layer->parts[0].name, ".", name), tensor, tensor.requires_grad_());
    }
    ++loaded;
  }
  return all;
}

// Text encoders are small beside a denoiser. They stay whole on the device, and are recomputed if all of it is.
void Learner::load(Network& network, at::Device device) {
  const Levers& levers = plan_.levers;
  const Network& denoiser = pipeline_.network(Role::denoiser);
  const bool is_denoiser = &network == &denoiser;
  const std::vector<Unit> units =
      is_denoiser && plan_.sharded() ? sharded_units(network, plan_.sharding) : std::vector<Unit>();
  std::map<const WeightState*, Rows> shards;
  for (const Unit& unit : units) {
    for (const WeightState* weight : unit)
      shards[weight] = rows_of(weight->shape, mesh_.shards.rank(), mesh_.shards.size());
  }
  loaded_.emplace_back(
      pipeline_, network,
      Placement{
          .compute = at::device(device).dtype(plan_.type),
          .trained_type = plan_.config.adapter ? std::nullopt : std::optional(type_named(plan_.config.train.weights)),
          .format = is_denoiser ? format_named(levers.quantize) : Format::plain,
          .cache_folder = plan_.config.cache_dir,
          .streamed = is_denoiser ? levers.streamed : 0,
          .mapped = levers.mapped,
          .channels_last = plan_.traits.channels_last,
          .shards = shards});
  if (!units.empty()) {
    sharder_ = std::make_unique<Sharder>(units, mesh_.shards, plan_.sharding.reshard, device,
                                         [this](const WeightState& weight, const Tensor& gradient) {
                                           updater_->add_gradient(trained_index_.at(&weight), gradient);
                                         });
  }
  for (int64_t i = 0; i < std::ssize(network.blocks); ++i) {
    network.blocks[i]->recompute =
        is_denoiser ? i < levers.recomputed : levers.recomputed == std::ssize(denoiser.blocks);
    network.blocks[i]->park = levers.inputs_on_host ? park_on_host : nullptr;
  }
}

void Learner::release_weights() const {
  for (const Loaded& loaded : loaded_) loaded.release();
  if (sharder_) sharder_->release();
}

void Learner::on_demand(const std::function<void()>& use) const {
  const auto finish = [&] {
    release_weights();
    if (sharder_) sharder_->serve();
  };
  world_->together([&] {
    release_weights();
    try {
      use();
    } catch (const std::exception& error) {
      if (!ends_the_device(error)) finish();
      throw;
    }
    finish();
  });
}

// A rank's shards must keep their other values for as long as any rank may ask for them.
void Learner::with_weights(Weights which, const std::function<void()>& use) const {
  release_weights();
  updater_->with_weights(which, [&] { on_demand(use); });
}

Tensor Learner::run_pass(TensorMap inputs) {
  const Tensor factor = inputs.extract("factor").mapped();
  const Batch batch = Batch::from_flat(std::move(inputs));
  if (dropout_.is_on()) dropout_.seeds = batch.seeds;
  const auto end_dropout = c10::make_scope_exit([&] { dropout_.seeds.reset(); });
  const Tensor loss = predict(pipeline_.model(), batch, plan_.config.objective.loss).loss;
  (loss * factor).backward();
  release_weights();
  return loss.detach();
}

Tensor Learner::accumulate(const Batch& batch, double factor, PassKind kind) {
  TensorMap inputs = batch.flat();
  inputs["factor"] = at::full({}, factor, batch.latents.options());
  // Under FSDP all collectives must keep one order, and a runner may replay a pass without its hooks.
  overlapping_ = kind.last && !sharder_ && !runner_;
  ++passes_begun_;
  if (sharder_) sharder_->begin_pass();
  Tensor loss = runner_ ? runner_->run([&](const TensorMap& given) { return run_pass(given); }, inputs, kind.frequent)
                        : run_pass(inputs);
  if (sharder_) sharder_->finish_pass();
  return loss;
}

// A pass without pictures only gathers and reduces.
void Learner::catch_up(int64_t passes) {
  overlapping_ = false;
  if (sharder_) sharder_->finish_pass();
  while (sharder_ && passes_begun_ < passes) {
    ++passes_begun_;
    sharder_->begin_pass();
    sharder_->finish_pass();
  }
  averager_->finish();
}

void Learner::find_gradients(int64_t most_passes, const std::function<void()>& run) {
  passes_begun_ = 0;
  world_->together([&] {
    try {
      run();
      catch_up(most_passes);
    } catch (const std::exception& error) {
      if (world_->alone() || ends_the_device(error)) throw;
      try {
        updater_->drop_gradients();
        catch_up(most_passes);
      } catch (const std::exception& again) {
        mesh_.all.end_run(again);
      }
      throw;
    }
  });
}

}  // namespace gesso
