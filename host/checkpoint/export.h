#pragma once

#include "checkpoint/run_folder.h"
#include "checkpoint/state_file.h"
#include "files/safetensors_header.h"
#include "plan/plan.h"
#include "step/optimizer_state.h"

namespace gesso {

/// The exports of a step, from the run folder: each of its forms, and the same again for an EMA.
std::vector<fs::path> export_names(const Config& config, int64_t step);

/// An `Error` if the file system would refuse the name of an export or a sample.
void require_possible_names(const Config& config, int64_t last_step);

bool has_exports(const Config& config, int64_t step);

/// From the run folder.
fs::path sample_name(const Config& config, int64_t step, size_t prompt);
bool has_samples(const Config& config, int64_t step);

/// What a sample's PNG says of the weights that drew it, by the names that exports of that step have.
Json weights_metadata(const Config& config, int64_t step);

/// An `Error` unless the values after that step are finite, also as `stored_as`.
void require_finite(const TensorMap& values, int64_t step, at::ScalarType stored_as);

/// The same, and also if a whole run has changed nothing.
void require_exportable(const TensorMap& values, const RunState& state, at::ScalarType stored_as);

struct Export {
  int64_t step = 0;
  at::ScalarType type = at::kFloat;
  Metadata metadata;
};

/// Writes the model's present weights, under the names for `which`.
void write_exports(const Config& config, const OpenedModel& opened, const Export& what, Weights which,
                   RunFolder& folder);

/// The files of one step's weights, or of their EMA, that it takes to draw with them.
struct SavedExport {
  int64_t step = 0;
  Weights which = Weights::plain;
  fs::path weights;  ///< an adapter in kohya's form, or a network's folder; empty if only words were trained
  std::vector<fs::path> embeddings;
};

/// Those in the run folder's ledger that are still there, by step, under any name that the run has had.
std::vector<SavedExport> saved_exports(const Config& config);

}  // namespace gesso
