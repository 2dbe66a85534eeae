#include "run/checkpoint_export.h"

#include <gesso/log.h>

#include "checkpoint/export.h"
#include "checkpoint/export_metadata.h"
#include "checkpoint/job.h"
#include "checkpoint/resume.h"
#include "report/run_reader.h"
#include "step/training_model.h"

namespace gesso {
namespace {

/// Stands in for an optimizer whose state no export needs, so that it takes no RAM.
class Stateless final : public Optimizer {
 public:
  std::string summary() const override { return ""; }
  OptimizerTraits traits(const Options& /*options*/) const override { return {}; }
  TensorMap initial_state(const Tensor& /*value*/, const Options& /*options*/) const override { return {}; }
  void step(const Update& /*update*/, const Options& /*options*/) const override {}
};

bool exports_from_state(const Chosen<Optimizer>& optimizer) {
  const Tensor value = at::zeros({2, 2});
  const Parameter some{
      .value = value, .state = optimizer.component->initial_state(value, optimizer.options), .rows = 2};
  return optimizer.component->averaged(some, optimizer.options).defined();
}

/// The run's, which an older checkpoint leaves to the plan beside it.
at::ScalarType compute_type(const Config& config, const RunState& state) {
  if (!state.precision.empty()) return type_named(state.precision);
  const Json planned = read_or_empty(config.output.dir / "plan.json").value("precision", Json());
  if (!config.train.precision && planned.is_string()) return type_named(planned);
  return Device().compute_type(config.train.precision);
}

/// A frozen denoiser's blocks stay in their files. Only an adapter that is not of low rank may look at them.
Execution execution_for(const Config& config, const RunState& state) {
  const Chosen<AdapterKind>& kind = config.adapter.kind;
  const bool reads_weights =
      config.trains(Trainable::Kind::adapter) && !kind.component->traits(kind.options).is_low_rank;
  return {.device = Device(),
          .type = compute_type(config, state),
          .cache_folder = config.cache_dir,
          .strategy = config.strategies.back(),
          .memory = {.quantize = reads_weights ? state.quantize : "none",
                     .swapped = config.is_frozen(Role::denoiser) ? all_blocks : 0}};
}

/// For a checkpoint that does not have the header. Nothing unless the dataset is still as it was.
std::optional<Metadata> metadata_from_dataset(const Config& config, const OpenedModel& opened, const RunState& state) {
  try {
    World alone{Place()};
    const Plan plan = make_plan(config, opened, alone, {.global_batch = state.global_batch});
    if (initial_state(plan).data != state.data) fail("The images or captions have changed.");
    return export_metadata(plan, opened.info(), dataset_metadata(plan.data), state.step);
  } catch (const Error& error) {
    log::warn(concat("This checkpoint is of an earlier release, and has no record of its dataset. So the exports go ",
                     "without tags and image counts. ", first_line(error)));
    return std::nullopt;
  }
}

}  // namespace

void export_checkpoint(Config config, const Checkpoint& checkpoint, RunFolder& folder) {
  const RunState& state = checkpoint.state();
  config.adapter.helper.clear();
  const OpenedModel opened = open_model(config, state.variants);
  if (model_digest(opened) != state.model)
    log::warn("The model's files have changed since the checkpoint. The exports are made with the new ones.");
  const auto known = state.metadata.empty() ? metadata_from_dataset(config, opened, state) : state.metadata;

  static const Stateless stateless;
  if (!exports_from_state(config.optimizer)) config.optimizer.component = &stateless;
  const Execution execution = execution_for(config, state);
  World alone{Place()};
  const TrainingModel training(config, execution, opened, alone, at::kCPU);
  std::vector<std::string> passed_over = unused_names(opened);
  for (const Trained& one : training.optimizer().trained()) passed_over.push_back(one.name + "/");
  checkpoint.restore(training.optimizer().snapshot(), passed_over);

  const Export what{.step = state.step,
                    .type = config.output.dtype ? type_named(*config.output.dtype) : execution.type,
                    .metadata = known.value_or(model_metadata(config, opened.info(), ranks_of(opened), state.step))};
  require_exportable(training.optimizer().values(), state, what.type);
  for (const Weights which : exported_weights(config))
    training.with_weights(which, [&] { write_exports(config, opened, what, which, folder); });
}

}  // namespace gesso
