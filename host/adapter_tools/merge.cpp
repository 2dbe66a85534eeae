// Converting, resizing and merging: which files go together, and under which names they are written.

#include <gesso/log.h>

#include "adapter_tools/metadata.h"
#include "adapter_tools/recognition.h"
#include "adapter_tools/rewriting.h"
#include "config/components.h"
#include "util/printable.h"
#include "util/text.h"

namespace gesso {
namespace {

using Candidates = Recognition::Candidates;

Surveys survey_all(const std::vector<WeightedFile>& files, Catalog& catalog) {
  const AdapterKinds kinds = adapter_kinds(catalog);
  Surveys inputs;
  for (const WeightedFile& file : files) {
    const Survey& survey = inputs.emplace_back(file, kinds).survey;
    survey.file().refuse_unread_kinds();
    if (!survey.fault().empty()) fail(survey.fault());
  }
  return inputs;
}

at::ScalarType type_of(const Surveys& inputs) {
  at::ScalarType type = inputs[0].survey.type();
  for (const WeightedSurvey& input : inputs) type = at::promote_types(type, input.survey.type());
  return type;
}

void require_low_rank(const Survey& survey, bool is_resized) {
  const auto& layers = survey.layers();
  auto other = std::ranges::find_if(layers, [](const auto& one) { return !one.is_low_rank && !one.is_difference; });
  if (other == layers.end() && is_resized && std::ranges::none_of(layers, &Survey::Layer::is_low_rank))
    other = layers.begin();
  if (other == layers.end()) return;
  fail(survey.file().path(), " is a ", other->kind.empty() ? "difference" : other->kind, " (see ", other->entry->stem,
       "), whose update is not the product of two thin matrices, so it has no rank to join or to lower. ",
       "`gesso adapter bake` adds any kinds to a model, and `gesso sample` takes several at once.");
}

/// The models that suit every file which is recognised at all. `unknown` gets any that is not.
Candidates shared_candidates(const Surveys& inputs, const Recognition& recognition, const Survey*& unknown) {
  Candidates shared;
  std::vector<std::string> known;
  for (const WeightedSurvey& input : inputs) {
    const Candidates own = recognition.candidates(input.survey);
    if (own.empty()) {
      unknown = &input.survey;
      continue;
    }
    if (known.empty()) shared = own;
    known.push_back(concat(input.survey.file().path(), " is for ", describe(own)));
    std::erase_if(shared, [&](const auto& one) {
      return std::ranges::count(own, one.outline, &Recognition::Candidate::outline) == 0;
    });
    if (shared.empty()) fail(join(known, ", and "), ". Only adapters for the same family and size can be merged.");
  }
  return shared;
}

/// Whether one file has all the stems that the others have, which shows that they name their layers alike. Where no
/// family tells their other names, one shared stem has to be enough.
bool are_named_alike(const Surveys& inputs, bool one_is_enough) {
  const auto stems_of = [](const WeightedSurvey& input) {
    std::set<std::string> stems;
    for (const Survey::Layer& layer : input.survey.layers()) stems.insert(layer.entry->stem);
    return stems;
  };
  const std::set<std::string> most =
      stems_of(*std::ranges::max_element(inputs, {}, [](const auto& input) { return input.survey.layers().size(); }));
  return std::ranges::all_of(inputs, [&](const WeightedSurvey& input) {
    const std::set<std::string> own = stems_of(input);
    const auto shared = std::ranges::count_if(own, [&](const std::string& stem) { return most.contains(stem); });
    return one_is_enough ? shared > 0 : shared == std::ssize(own);
  });
}

[[noreturn]] void refuse_unknown(const Survey& survey) {
  fail("No family has the layers of ", survey.file().path(), ", such as ", survey.layers()[0].entry->stem,
       ", so Gesso cannot tell their other names. If `gesso plugins` lists its family, add --model.");
}

Skeleton skeleton_for(const Surveys& inputs, const Candidates& candidates, AdapterForm form) {
  std::vector<const Survey*> surveys;
  for (const WeightedSurvey& input : inputs) surveys.push_back(&input.survey);
  const Outline& chosen = *candidates[0].outline;
  Skeleton skeleton = chosen.skeleton_for(surveys);
  const std::set<std::string> naming = naming_of(skeleton, form);
  const std::string& path = surveys[0]->file().path();
  bool is_a_guess = false;
  for (const auto& [other, fit] : candidates) {
    if (other == &chosen || naming_of(other->skeleton_for(surveys), form) == naming) continue;
    if (other->family() != chosen.family()) {
      fail(path, " may be for ", describe(candidates), ", which name these layers differently. ",
           "Add --model with the model that it was made for.");
    }
    is_a_guess = true;
  }
  if (is_a_guess) {
    log::warn(
        printable(concat(path, " is not for a published size of ", chosen.family(), ", so its blocks are numbered ",
                         "as in the smallest model that has them. Add --model to be sure.")));
  }
  return skeleton;
}

/// Only kohya's has a place for differences.
AdapterForm form_for(const Surveys& inputs) {
  const auto has_differences = [](const WeightedSurvey& input) {
    return std::ranges::any_of(input.survey.layers(), &Survey::Layer::is_difference);
  };
  return inputs[0].survey.is_in_kohyas_form() || std::ranges::any_of(inputs, has_differences) ? AdapterForm::kohya
                                                                                              : AdapterForm::diffusers;
}

void write_sum(const Surveys& inputs, const StoredModel* model, Catalog& catalog, AdapterWriter& writer) {
  const AdapterForm form = form_for(inputs);
  if (model != nullptr) return write_by_layers(inputs, model->skeleton(), form, writer);
  if (inputs.size() == 1) return write_by_keys(inputs, writer);
  const Recognition recognition(catalog);
  const Survey* unknown = nullptr;
  const Candidates candidates = shared_candidates(inputs, recognition, unknown);
  if (are_named_alike(inputs, /*one_is_enough=*/candidates.empty())) return write_by_keys(inputs, writer);
  if (unknown != nullptr) refuse_unknown(*unknown);
  write_by_layers(inputs, skeleton_for(inputs, candidates, form), form, writer);
}

std::string finish(const AdapterWriter& writer, Metadata metadata) {
  note_ranks(metadata, writer.usual_rank(/*of_convolutions=*/false), writer.usual_rank(/*of_convolutions=*/true));
  return writer.finish(metadata);
}

}  // namespace

std::string convert_adapter(const fs::path& file, AdapterForm form, const AdapterOutput& output,
                            const StoredModel* model, Catalog& catalog) {
  const Surveys inputs = survey_all({{file}}, catalog);
  const Survey& survey = inputs[0].survey;
  AdapterWriter writer(output, survey.type());
  if (model != nullptr) {
    write_by_layers(inputs, model->skeleton(), form, writer);
  } else {
    const Recognition recognition(catalog);
    const Candidates candidates = recognition.candidates(survey);
    if (candidates.empty()) refuse_unknown(survey);
    write_by_layers(inputs, skeleton_for(inputs, candidates, form), form, writer);
  }
  return finish(writer, carried_over(survey.file().contents().metadata()));
}

std::string merge_adapters(const std::vector<WeightedFile>& files, const AdapterOutput& output,
                           const StoredModel* model, Catalog& catalog) {
  const Surveys inputs = survey_all(files, catalog);
  std::vector<Metadata> headers;
  for (const WeightedSurvey& input : inputs) {
    require_low_rank(input.survey, inputs.size() == 1 && output.rank);
    headers.push_back(carried_over(input.survey.file().contents().metadata()));
  }
  AdapterWriter writer(output, type_of(inputs));
  write_sum(inputs, model, catalog, writer);
  Metadata metadata = files.size() == 1 ? headers[0] : merged(headers, output.path);
  if (files.size() > 1 || files[0].weight != 1) metadata["modelspec.merged_from"] = names_and_weights(files);
  return finish(writer, metadata);
}

}  // namespace gesso
