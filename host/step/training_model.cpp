#include "step/training_model.h"

#include <c10/util/ScopeExit.h>
#include <gesso/runtime/ample_memory.h>

#include <set>

#include "memory/activation_offload.h"
#include "memory/quantized_file.h"
#include "memory/transfer.h"
#include "trainables/adapter_reader.h"
#include "trainables/attach.h"

namespace gesso {
namespace {

/// The driver may pin only so much, as under WSL2. Holding this while weights and state take theirs leaves room for the
/// batches and the staging buffers, which every micro-batch uses.
Tensor room_for_batches(const Config& config, const Execution& execution, at::Device device) {
  return device.is_cuda() && keeps_state_on_host(config, execution)
             ? host_empty({pinned_for_batches}, at::kByte, device)
             : Tensor();
}

std::set<const WeightState*> weights_in_blocks(const Network& network) {
  std::set<const WeightState*> all;
  for (const auto& block : network.blocks) {
    for (const auto& weight : block->weights) all.insert(weight.get());
  }
  return all;
}

/// For an adapter's tensor of that name.
double rate_ratio(const AdapterSettings& adapter, const std::string& tensor) {
  const auto* ups = static_cast<const HasUpMatrices*>(adapter.kind.component->extension(HasUpMatrices::name));
  return ups != nullptr && ups->is_up_matrix(tensor) ? adapter.lr_ratio : 1;
}

}  // namespace

bool keeps_state_on_host(const Config& config, const Execution& execution) {
  return execution.memory.swapped > 0 || execution.memory.optimizer_on_host || config.train.ema_on_host;
}

TrainingModel::TrainingModel(const Config& config, const Execution& execution, const OpenedModel& opened, World& world,
                             at::Device device)
    : config_(config),
      execution_(execution),
      opened_(opened),
      world_(world),
      mesh_(world.mesh(execution.sharding.ranks, device)),
      adapters_{.dropout = {config.adapter.dropout, config.adapter.rank_dropout, config.adapter.module_dropout}} {
  const std::vector<TrainedNetwork> networks = trained_networks(config, opened);
  const Tensor kept_free = room_for_batches(config, execution, device);
  detach_adapters(opened);  // those of an attempt that ran out of memory while it was loading
  const Format format = format_named(execution.memory.quantize);
  world_.together([&] {  // one rank of each machine quantises for all
    if (format != Format::plain && !device.is_meta() && !world_.alone() && world_.place().local_rank == 0)
      open_quantized(opened, opened.network(Role::denoiser), format, config.cache_dir);
  });
  world_.together([&] { load(device); });
  on_demand([&] {
    const AdapterSettings& adapter = config.adapter;
    attach_adapters(config, opened, adapters_, device);
    if (!adapter.helper.empty())
      attach_file(opened, adapter.helper, adapter.readers, {.device = device, .control = &helper_});
    words_ = TrainedWords(config, opened, device);
  });

  OptimizerState::Setup setup{.device = device,
                              .on_host = execution.memory.optimizer_on_host,
                              .copies_beside = execution.on_gpu(),
                              .fixed_gradients = execution.traits.fixes_addresses,
                              .flat = !config.trains(Trainable::Kind::weights) && !execution.memory.optimizer_on_host,
                              .shards = mesh_.shards};
  if (!world_.alone() && !setup.flat)
    setup.arrived = [this](size_t index) { overlapping_ ? reducer_->arrived(index) : void(); };
  world_.together([&] {
    optimizer_.emplace(config, list_trained(networks, device), setup);
    if (setup.flat) copy_loras(networks);
  });
  if (const int64_t metrics = std::ssize(objective_traits(config).metrics); metrics > 0)
    metric_sums_ = at::zeros({metrics}, at::device(device));
  reducer_.emplace(*optimizer_, mesh_);
  if (!device.is_meta()) renew_runner();
}

// A CPU casts nothing, and is not held up by its memory or by launches.
void TrainingModel::copy_loras(const std::vector<TrainedNetwork>& networks) {
  const auto* strategy =
      static_cast<const ReadsLoraCopies*>(execution_.strategy.component->extension(ReadsLoraCopies::name));
  if (strategy == nullptr || !execution_.on_gpu() || adapters_.dropout.is_on()) return;
  lora_copier_ =
      LoraCopier(networks, *strategy, execution_.memory.ample && opened_.model().extension(takes_row_gaps) != nullptr);
}

void TrainingModel::renew_runner() {
  if (std::exchange(runner_, nullptr)) execution_.device.release_unused();
  runner_ = execution_.strategy.component->pass_runner(execution_.platform(), execution_.strategy.options);
}

int64_t TrainingModel::weight_bytes() const {
  int64_t bytes = 0;
  for (const auto& [network, loaded] : loaded_) bytes += loaded.device_bytes();
  return bytes;
}

void TrainingModel::limit_norms(const std::vector<double>& rates) const {
  if (config_.adapter.max_norm > 0) gesso::limit_norms(opened_, config_.adapter.max_norm);
  for (size_t i = 0; const Trainable& one : config_.trainables) {
    if (rates[i++] > 0 && one.kind == Trainable::Kind::tokens) words_.renormalise(one.word);
  }
}

TrainingModel::~TrainingModel() { detach_adapters(opened_); }

std::vector<Trained> TrainingModel::list_trained(const std::vector<TrainedNetwork>& networks, at::Device device) {
  std::vector<Trained> all;
  for (const TrainedNetwork& one : networks) {
    const Network* network = one.network;
    const auto add = [&](const std::string& name, const Tensor& value, const Tensor& leaf, bool in_block) -> Trained& {
      return all.emplace_back(Trained{.name = concat(network->spec.folder, ".", name),
                                      .value = value.detach(),
                                      .leaf = leaf,
                                      .trainable = static_cast<size_t>(one.trainable - config_.trainables.data()),
                                      .place = {network->spec.folder, in_block}});
    };
    if (one.trainable->kind == Trainable::Kind::tokens) {
      const Tensor rows = words_.rows(*network, one.trainable->word);
      Trained& added = add(concat("embeddings.", one.trainable->word), rows, rows.requires_grad_(), false);
      added.place.group = added.name;
      continue;
    }
    const std::set<const WeightState*> in_blocks = weights_in_blocks(*network);
    for (const auto& weight : network->weights) {
      if (!weight->leaf.defined()) continue;
      trained_index_[weight.get()] = all.size();
      Trained& added = add(weight->stored[0].name, weight->value, weight->leaf, in_blocks.contains(weight.get()));
      added.value_on_host = loaded_.at(network).on_host(*weight);
      if (!sharder_ || weight->residence != sharder_.get()) continue;
      added.shard = rows_of(weight->shape, mesh_.shards.rank(), mesh_.shards.size());
      added.leaf = at::empty({0}, weight->value.options().device(device));
    }
    for (const auto& layer : network->layers()) {
      if (!layer->adapter) continue;
      for (const auto& [name, tensor] : layer->adapter->tensors()) {
        Trained& added = add(concat(layer->parts[0].name, ".", name), tensor, tensor.requires_grad_(), layer->in_block);
        added.rate_ratio = rate_ratio(config_.adapter, name);
      }
    }
  }
  return all;
}

// A side network runs first, so its blocks are gathered before the denoiser's. Its other weights stay whole, and so do
// the text encoders, which are small beside a denoiser.
void TrainingModel::load(at::Device device) {
  std::vector<Unit> all;
  for (Network* network : networks_in_training(config_, opened_)) {
    const Role role = network->spec.role;
    std::vector<Unit> units;
    if (execution_.sharded() && role != Role::text_encoder) units = sharded_units(*network, execution_.sharding);
    if (!units.empty() && role == Role::side_network) units.erase(units.begin());
    load(*network, units, device);
    set_checkpointing(*network, device);
    all.insert(all.empty() ? all.begin() : all.begin() + 1, units.begin(), units.end());
  }
  if (all.empty()) return;
  sharder_ = std::make_unique<Sharder>(all, mesh_.shards, execution_.sharding.reshard, evaluations_of(config_), device,
                                       [this](const WeightState& weight, const Tensor& gradient) {
                                         optimizer_->add_gradient(trained_index_.at(&weight), gradient);
                                       });
}

void TrainingModel::load(Network& network, const std::vector<Unit>& sharded, at::Device device) {
  const MemorySettings& settings = execution_.memory;
  const bool is_denoiser = network.spec.role == Role::denoiser;
  std::map<const WeightState*, Rows> shards;
  for (const Unit& unit : sharded) {
    for (const WeightState* weight : unit)
      shards[weight] = rows_of(weight->shape, mesh_.shards.rank(), mesh_.shards.size());
  }
  loaded_.try_emplace(
      &network, opened_, network,
      Placement{.compute = at::device(device).dtype(execution_.type),
                .trained_type = config_.is_frozen(network.spec.role) ? std::nullopt
                                                                     : std::optional(type_named(config_.train.weights)),
                .format = is_denoiser ? format_named(settings.quantize) : Format::plain,
                .cache_folder = config_.cache_dir,
                .swapped = is_denoiser ? settings.swapped : 0,
                .mapped = settings.mapped,
                .channels_last = execution_.traits.channels_last,
                .shards = shards});
}

// The settings count the denoiser's blocks. A side network has the same share checkpointed, and a text encoder all of
// its blocks if the denoiser has.
void TrainingModel::set_checkpointing(const Network& network, at::Device device) const {
  const MemorySettings& settings = execution_.memory;
  decltype(BlockState::offload) offload;
  if (settings.offload_activations) {
    offload = [shared = std::make_shared<ActivationOffload>(device, execution_.on_gpu())](const Tensors& inputs) {
      return (*shared)(inputs);
    };
  }
  const int64_t counted = std::ssize(opened_.network(Role::denoiser).blocks);
  const int64_t own = std::ssize(network.blocks);
  const int64_t keeping_only_inputs = settings.checkpointed - settings.selective;
  const bool is_encoder = network.spec.role == Role::text_encoder;
  for (int64_t i = 0; i < own; ++i) {
    const int64_t place = i * counted / own;
    network.blocks[i]->selective = is_encoder ? keeping_only_inputs == 0 : place >= keeping_only_inputs;
    network.blocks[i]->checkpointed = is_encoder ? settings.checkpointed == counted : place < settings.checkpointed;
    network.blocks[i]->offload = offload;
  }
}

void TrainingModel::release_weights() const {
  for (const auto& [network, loaded] : loaded_) loaded.release();
  if (sharder_) sharder_->release();
}

void TrainingModel::on_demand(const std::function<void()>& use) const {
  const auto finish = [&] {
    release_weights();
    if (sharder_) sharder_->serve();
  };
  world_.together([&] {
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
  helper_.strength = 0;
  adapters_.row_strengths.reset();
  optimizer_->with_weights(which, [&] {
    lora_copier_.refresh();
    on_demand(use);
  });
}

Loss TrainingModel::forward(const Batch& batch, const Options& options) {
  lora_copier_.refresh();
  return loss_of(batch, options);
}

Loss TrainingModel::loss_of(const Batch& batch, const Options& options) {
  helper_.strength = 1;
  adapters_.row_strengths.reset();
  return HostPass(config_.objective.kind, batch, opened_.model(), adapters_, sharder_.get()).loss(options);
}

Tensor TrainingModel::forward_backward(const Batch& batch, double factor, Turn turn) {
  const PassRunner::Pass pass = [&](TensorMap given) {
    const Tensor scale = given.extract("factor").mapped();
    if (adapters_.dropout.is_on()) adapters_.dropout.seeds = given.at("batch.seeds");
    const auto end_of_rows =
        c10::make_scope_exit([&] { adapters_.dropout.seeds = adapters_.row_strengths = Tensor(); });
    std::optional<AmpleMemory> ample;
    if (execution_.memory.ample) ample.emplace(lora_copier_.widest_border());
    Loss loss = loss_of({std::move(given), batch.numbers}, config_.objective.kind.options);
    loss.prediction.reset();
    if (metric_sums_.defined()) metric_sums_.addcmul_(at::stack(loss.metrics), scale);
    (loss.sum * scale).backward();
    // The frozen blocks that backward ends with are the first that the next micro-batch needs.
    if (sharder_ || !config_.is_frozen(Role::denoiser)) release_weights();
    return loss.sum.detach();
  };
  TensorMap inputs = batch.tensors;
  inputs["factor"] = at::full({}, factor, inputs.at("batch.latents").options());
  // Under FSDP all collectives must keep one order, and a runner may replay a micro-batch without its hooks.
  overlapping_ = turn.last && !sharder_ && !runner_;
  lora_copier_.refresh();
  ++micro_batches_begun_;
  if (sharder_) sharder_->begin_micro_batch();
  Tensor loss = runner_ ? runner_->run(pass, inputs, turn.frequent) : pass(inputs);
  if (sharder_) sharder_->finish_micro_batch();
  optimizer_->await_gradients();
  return loss;
}

// A micro-batch without images only gathers and reduces.
void TrainingModel::reduce_gradients(int64_t most) {
  overlapping_ = false;
  if (sharder_) sharder_->finish_micro_batch();
  while (sharder_ && micro_batches_begun_ < most) {
    ++micro_batches_begun_;
    sharder_->begin_micro_batch();
    sharder_->finish_micro_batch();
  }
  reducer_->finish();
  optimizer_->await_gradients();
  micro_batches_begun_ = 0;
}

}  // namespace gesso
