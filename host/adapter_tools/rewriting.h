#pragma once

#include <deque>
#include <set>

#include "adapter_tools/adapter_writer.h"
#include "adapter_tools/skeleton.h"
#include "adapter_tools/survey.h"

/// The two ways in which adapters' files become one: under their own keys, or under those of a model's layers.
namespace gesso {

struct WeightedSurvey {
  WeightedSurvey(const WeightedFile& file, const AdapterKinds& kinds) : survey(file.path, kinds), weight(file.weight) {}

  Survey survey;
  double weight;
};
using Surveys = std::deque<WeightedSurvey>;

/// For files that name their layers alike, and have only those of low rank and differences. It needs no family. A
/// layer's keys are those of the file with the most layers that has it.
void write_by_keys(const Surveys& inputs, AdapterWriter& writer);

/// As Gesso's exports have them. Several inputs must be of low rank.
void write_by_layers(const Surveys& inputs, const Skeleton& skeleton, AdapterForm form, AdapterWriter& writer);

/// All that such a file's keys and its order of rows depend on.
std::set<std::string> naming_of(const Skeleton& skeleton, AdapterForm form);

}  // namespace gesso
