#pragma once

#include "files/safetensors_header.h"
#include "plan/plan.h"

/// What model managers show of an export. It has no path, no name of a dataset's folder and no time, so the same run
/// gives the same bytes anywhere.
namespace gesso {

/// What can be said without the dataset.
Metadata model_metadata(const Config& config, const ModelInfo& info, const std::vector<RankCount>& ranks, int64_t step);

/// It reads every caption, so a run asks once.
Metadata dataset_metadata(const DataPlan& data);

/// All of it.
Metadata export_metadata(const Plan& plan, const ModelInfo& info, Metadata of_dataset, int64_t step);

}  // namespace gesso
