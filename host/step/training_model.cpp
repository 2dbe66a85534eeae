#include "step/training_model.h"

#include <c10/util/ScopeExit.h>

#include "memory/quantized_file.h"
#include "memory/transfer.h"
#include "trainables/attach.h"

namespace gesso {
namespace {

/// The driver may pin only so much, as under WSL2. Holding this while weights and state take theirs leaves room for the
/// batches and the staging buffers, which every pass uses.
Tensor room_for_batches(const Plan& plan, at::Device device) {
  return device.is_cuda() && keeps_state_on_host(plan) ? host_empty({pinned_for_batches}, at::kByte, device) : Tensor();
}

Dropout dropout_for(const Config& config) {
  const AdapterSettings adapter = config.adapter.value_or(AdapterSettings());
  return {.features = adapter.dropout, .ranks = adapter.rank_dropout, .layers = adapter.module_dropout};
}

}  // namespace

bool keeps_state_on_host(const Plan& plan) {
  return plan.memory.swapped > 0 || plan.memory.optimizer_on_host || plan.config.train.ema_on_host;
}

TrainingModel::TrainingModel(const Plan& plan, const OpenedModel& opened, at::Device device)
    : plan_(plan),
      opened_(opened),
      world_(device.is_meta() ? std::make_shared<World>(Place{.ranks = plan.world->place().ranks}) : plan.world),
      mesh_(world_->mesh(plan.sharding.ranks, device)),
      dropout_(dropout_for(plan.config)) {
  const Config& config = plan.config;
  std::vector<Network*> networks{&opened.network(Role::denoiser)};
  for (const TextEncoder* encoder : opened.model().text_encoders()) {
    if (is_trained(*encoder, config)) networks.push_back(&opened.network(*encoder));
  }
  if (config.train_text_encoders && networks.size() == 1) {
    fail("adapter.text_encoders is true, but ", opened.info().name,
         " has no text encoder that can be trained. Remove it.");
  }
  const Tensor kept_free = room_for_batches(plan, device);
  detach_adapters(opened);  // those of a learner that ran out of memory while it was being made
  const Format format = format_named(plan.memory.quantize);
  world_->together([&] {  // one rank of each machine quantises for all
    if (format != Format::plain && !device.is_meta() && !world_->alone() && world_->place().local_rank == 0)
      open_quantized(opened, *networks[0], format, config.cache_dir);
  });
  world_->together([&] {
    for (Network* network : networks) load(*network, device);
  });
  on_demand([&] {
    if (config.adapter) attach_adapters(opened, networks, *config.adapter, dropout_, config.train.seed, device);
  });

  OptimizerState::Setup setup{.device = device,
                              .on_host = plan.memory.optimizer_on_host,
                              .fixed_gradients = plan.traits.fixes_addresses,
                              .shards = mesh_.shards};
  if (!world_->alone()) setup.arrived = [this](size_t index) { overlapping_ ? reducer_->arrived(index) : void(); };
  world_->together([&] { optimizer_.emplace(config, list_trained(networks, device), setup); });
  reducer_.emplace(*optimizer_, mesh_);
  if (!device.is_meta()) renew_runner();
}

void TrainingModel::renew_runner() {
  runner_.reset();
  runner_ = plan_.strategy.component->pass_runner(plan_.platform(), plan_.strategy.options);
}

void TrainingModel::limit_adapter_norms() const {
  if (plan_.config.adapter && plan_.config.adapter->max_norm > 0) limit_norms(opened_, plan_.config.adapter->max_norm);
}

TrainingModel::~TrainingModel() { detach_adapters(opened_); }

std::vector<Trained> TrainingModel::list_trained(const std::vector<Network*>& networks, at::Device device) {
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
void TrainingModel::load(Network& network, at::Device device) {
  const MemorySettings& settings = plan_.memory;
  const Network& denoiser = opened_.network(Role::denoiser);
  const bool is_denoiser = &network == &denoiser;
  const std::vector<Unit> units =
      is_denoiser && plan_.sharded() ? sharded_units(network, plan_.sharding) : std::vector<Unit>();
  std::map<const WeightState*, Rows> shards;
  for (const Unit& unit : units) {
    for (const WeightState* weight : unit)
      shards[weight] = rows_of(weight->shape, mesh_.shards.rank(), mesh_.shards.size());
  }
  loaded_.emplace_back(
      opened_, network,
      Placement{
          .compute = at::device(device).dtype(plan_.type),
          .trained_type = plan_.config.adapter ? std::nullopt : std::optional(type_named(plan_.config.train.weights)),
          .format = is_denoiser ? format_named(settings.quantize) : Format::plain,
          .cache_folder = plan_.config.cache_dir,
          .swapped = is_denoiser ? settings.swapped : 0,
          .mapped = settings.mapped,
          .channels_last = plan_.traits.channels_last,
          .shards = shards});
  if (!units.empty()) {
    sharder_ = std::make_unique<Sharder>(units, mesh_.shards, plan_.sharding.reshard, device,
                                         [this](const WeightState& weight, const Tensor& gradient) {
                                           optimizer_->add_gradient(trained_index_.at(&weight), gradient);
                                         });
  }
  for (int64_t i = 0; i < std::ssize(network.blocks); ++i) {
    network.blocks[i]->checkpointed =
        is_denoiser ? i < settings.checkpointed : settings.checkpointed == std::ssize(denoiser.blocks);
    network.blocks[i]->offload = settings.offload_activations ? offload_to_host : nullptr;
  }
}

void TrainingModel::release_weights() const {
  for (const Loaded& loaded : loaded_) loaded.release();
  if (sharder_) sharder_->release();
}

void TrainingModel::on_demand(const std::function<void()>& use) const {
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
void TrainingModel::with_weights(Weights which, const std::function<void()>& use) const {
  release_weights();
  optimizer_->with_weights(which, [&] { on_demand(use); });
}

Tensor TrainingModel::run_pass(TensorMap inputs) {
  const Tensor factor = inputs.extract("factor").mapped();
  const Batch batch = Batch::from_flat(std::move(inputs));
  if (dropout_.is_on()) dropout_.seeds = batch.seeds;
  const auto end_dropout = c10::make_scope_exit([&] { dropout_.seeds.reset(); });
  const Tensor loss = predict(opened_.model(), batch, plan_.config.objective.loss).loss;
  (loss * factor).backward();
  release_weights();
  return loss.detach();
}

Tensor TrainingModel::accumulate(const Batch& batch, double factor, PassKind kind) {
  TensorMap inputs = batch.flat();
  inputs["factor"] = at::full({}, factor, batch.latents.options());
  // Under FSDP all collectives must keep one order, and a runner may replay a pass without its hooks.
  overlapping_ = kind.last && !sharder_ && !runner_;
  ++micro_batches_begun_;
  if (sharder_) sharder_->begin_micro_batch();
  Tensor loss = runner_ ? runner_->run([&](const TensorMap& given) { return run_pass(given); }, inputs, kind.frequent)
                        : run_pass(inputs);
  if (sharder_) sharder_->finish_micro_batch();
  return loss;
}

// A pass without images only gathers and reduces.
void TrainingModel::catch_up(int64_t micro_batches) {
  overlapping_ = false;
  if (sharder_) sharder_->finish_micro_batch();
  while (sharder_ && micro_batches_begun_ < micro_batches) {
    ++micro_batches_begun_;
    sharder_->begin_micro_batch();
    sharder_->finish_micro_batch();
  }
  reducer_->finish();
}

void TrainingModel::find_gradients(int64_t most_micro_batches, const std::function<void()>& run) {
  micro_batches_begun_ = 0;
  world_->together([&] {
    try {
      run();
      catch_up(most_micro_batches);
    } catch (const std::exception& error) {
      if (world_->alone() || ends_the_device(error)) throw;
      try {
        optimizer_->drop_gradients();
        catch_up(most_micro_batches);
      } catch (const std::exception& again) {
        mesh_.all.end_run(again);
      }
      throw;
    }
  });
}

}  // namespace gesso
