#include "adapter_tools/rewriting.h"

#include <gesso/log.h>

#include "trainables/placed_adapter.h"
#include "util/printable.h"
#include "util/text.h"

namespace gesso {
namespace {

const std::string down_suffix = "lora_down.weight";
const std::string up_suffix = "lora_up.weight";

/// Their ranks add up. One alone keeps its alpha, unless that would be negative.
ops::Lora sum_of(const std::vector<ops::Lora>& updates) {
  if (updates.size() == 1 && updates[0].scale > 0) return updates[0];
  Tensors downs;
  Tensors ups;
  for (const ops::Lora& update : updates) {
    downs.push_back(update.down);
    ups.push_back(update.up * update.scale);
  }
  return {.down = at::cat(downs), .up = at::cat(ups, 1), .scale = 1};
}

struct Term {
  const WeightedSurvey* input = nullptr;
  const Survey::Layer* layer = nullptr;
};

void require_alike(const Term& one, const Term& other) {
  const auto sides = [](const Term& term) {
    const AdapterFile::Entry& entry = *term.layer->entry;
    if (!term.layer->is_difference) return Shape{term.layer->site.out, term.layer->site.in};
    return term.input->survey.file().contents().tensors().at(entry.keys.at(entry.difference())).sizes().vec();
  };
  const std::string& stem = one.layer->entry->stem;
  const std::string& first = one.input->survey.file().path();
  const std::string& second = other.input->survey.file().path();
  if (one.layer->is_difference != other.layer->is_difference) {
    fail(stem, " is of low rank in only one of ", first, " and ", second,
         ", so the two have no ranks to join. `gesso adapter bake` adds both to a model.");
  }
  if (sides(one) != sides(other)) {
    fail(stem, " is ", at::IntArrayRef(sides(one)), " in ", first, " and ", at::IntArrayRef(sides(other)), " in ",
         second, ", so they are for different models. Merge adapters that were made for the same.");
  }
}

void write_terms(const std::vector<Term>& terms, AdapterWriter& writer) {
  const Survey::Layer& first = *terms[0].layer;
  const auto& keys = first.entry->keys;
  std::vector<ops::Lora> updates;
  Tensor difference;
  for (const Term& term : terms) {
    require_alike(terms[0], term);
    const auto& [survey, weight] = *term.input;
    if (first.is_difference) {
      const Tensor own = survey.file().values(term.layer->entry->keys.at(first.entry->difference())) * weight;
      difference = difference.defined() ? difference + own : own;
    } else {
      updates.emplace_back(survey.update_of(*term.layer)).scale *= weight;
    }
  }
  if (first.is_difference) return writer.add(keys.at(first.entry->difference()), difference);
  const auto key = [&](const std::string& suffix) {
    return keys.contains(suffix) ? keys.at(suffix) : concat(first.entry->stem, ".", suffix);
  };
  writer.add({first.entry->stem, key(down_suffix), key(up_suffix), keys.contains("alpha") ? key("alpha") : ""},
             first.site, sum_of(updates));
}

/// With the embeddings that came in the files.
void write_chosen(const Surveys& inputs, const std::function<bool(const AdapterFile::Entry*)>& is_chosen,
                  AdapterWriter& writer) {
  std::vector<const WeightedSurvey*> sorted;
  for (const WeightedSurvey& input : inputs) sorted.push_back(&input);
  std::ranges::stable_sort(sorted, std::greater(), [](const auto* input) { return input->survey.layers().size(); });
  std::map<std::pair<std::string, bool>, std::vector<Term>> by_stem;
  for (const WeightedSurvey* input : sorted) {
    const AdapterFile& file = input->survey.file();
    for (const std::string& key : file.embedding_keys()) writer.add(key, file.values(key));
    for (const Survey::Layer& layer : input->survey.layers()) {
      if (!is_chosen(layer.entry)) continue;
      if (layer.is_low_rank || layer.is_difference) {
        by_stem[{underscored(layer.entry->stem), layer.entry->of_bias}].push_back({input, &layer});
      } else {
        for (const auto& [suffix, key] : layer.entry->keys) writer.add(key, file.contents().tensors().at(key));
      }
    }
  }
  for (const auto& [stem, terms] : by_stem) write_terms(terms, writer);
}

/// A part of a fused matrix keeps the ranks that change it.
void write_parts(const KeyPlace& place, const ops::Lora& update, AdapterWriter& writer) {
  const AdapterSite site = site_of(*place.network, *place.layer, at::kCPU);
  const bool prunes = place.layer->parts.size() > 1 && update.up.any().item<bool>();
  for (int64_t row = 0; const auto& [path, features] : place.layer->parts) {
    ops::Lora part = update;
    part.up = update.up.narrow(0, std::exchange(row, row + features), features);
    if (prunes) {
      const Tensor used = part.up.any(0).nonzero().flatten();
      if (used.numel() == 0) continue;
      part.down = part.down.index_select(0, used);
      part.up = part.up.index_select(1, used);
    }
    const std::string key = diffusers_key(*place.network, path);
    writer.add({.stem = key, .down = key + ".lora_A.weight", .up = key + ".lora_B.weight"}, site, part);
  }
}

void write_update(const KeyPlace& place, ops::Lora update, AdapterForm form, AdapterWriter& writer) {
  if (form == AdapterForm::diffusers) return write_parts(place, update, writer);
  const AdapterSite site = site_of(*place.network, *place.layer, at::kCPU);
  const std::string key = kohya_key(*place.network, *place.layer);
  update.up = site.rows.reordered(update.up);
  writer.add({key, concat(key, ".", down_suffix), concat(key, ".", up_suffix), key + ".alpha"}, site, update);
}

/// For a kind that is not of low rank. What it writes may depend on the layer's weight.
void write_as_exported(const KeyPlace& place, AttachedAdapter& adapter, AdapterForm form, const AdapterFile& file,
                       AdapterWriter& writer) {
  static const AdapterControl control;
  if (form == AdapterForm::diffusers) {
    const TensorMap tensors = adapter.to_diffusers();
    if (tensors.empty()) {
      fail(file.path(), " is a ", adapter.kind(), ", which has no form for diffusers. ",
           "`gesso adapter bake` adds it to a model, which diffusers then loads.");
    }
    for (const auto& [key, tensor] : tensors) writer.add(key, tensor);
    return;
  }
  adapter.start_training(control, 0);
  for (const auto& [part, tensors] : adapter.to_kohya()) {
    for (const auto& [suffix, tensor] : tensors)
      writer.add(concat(kohya_key(*place.network, *place.layer, part), ".", suffix), tensor);
  }
}

void write_layer(const WeightState* weight, const Surveys& inputs, std::vector<PlacedAdapter>& placed, AdapterForm form,
                 AdapterWriter& writer) {
  std::vector<ops::Lora> updates;
  KeyPlace place;
  for (size_t i = 0; i < placed.size(); ++i) {
    const auto changes = placed[i].by_weight().find(weight);
    if (changes == placed[i].by_weight().end()) continue;
    place = changes->second[0].place;
    const auto adapter = placed[i].adapter_of(changes->second, at::kCPU, inputs[i].weight);
    placed[i].require_all_taken();
    if (const auto update = adapter->low_rank()) {
      updates.push_back(*update);
    } else if (placed.size() == 1 && inputs[i].weight == 1) {
      return write_as_exported(place, *adapter, form, placed[i].file(), writer);
    } else {
      fail(placed[i].file().path(), " changes the whole matrix of ", changes->second[0].entry->stem,
           ", so it has no ranks to join. `gesso adapter bake` adds it to a model.");
    }
  }
  write_update(place, sum_of(updates), form, writer);
}

/// What is left once the layers are written. Only kohya's form has a place for it.
void write_others(const Surveys& inputs, const std::vector<PlacedAdapter>& placed, AdapterForm form,
                  AdapterWriter& writer) {
  std::set<const AdapterFile::Entry*> others;
  for (const PlacedAdapter& one : placed) {
    std::vector<std::string> unread = one.file().embedding_keys();
    for (const AdapterFile::Entry* entry : one.dropped()) unread.push_back((*others.insert(entry).first)->stem);
    for (const auto& [weight, changes] : one.by_weight()) {
      if (changes[0].place.layer != nullptr) continue;
      if (form == AdapterForm::diffusers) {
        fail(one.file().path(), " also changes biases, norms or embeddings (see ", changes[0].entry->stem,
             "), which diffusers' form cannot hold. `gesso adapter bake` adds all of it to a model.");
      }
      for (const PlacedAdapter::Change& change : changes) others.insert(change.entry);
    }
    if (form == AdapterForm::diffusers && !unread.empty())
      log::warn(printable(concat("diffusers' form has no place for ", join_some(unread, 3), ", which is left out.")));
  }
  if (form == AdapterForm::kohya)
    write_chosen(inputs, [&](const AdapterFile::Entry* entry) { return others.contains(entry); }, writer);
}

}  // namespace

void write_by_keys(const Surveys& inputs, AdapterWriter& writer) {
  write_chosen(inputs, [](const AdapterFile::Entry*) { return true; }, writer);
}

void write_by_layers(const Surveys& inputs, const Skeleton& skeleton, AdapterForm form, AdapterWriter& writer) {
  const KeyIndex index(skeleton.networks);
  std::vector<PlacedAdapter> placed;
  for (const WeightedSurvey& input : inputs)
    placed.emplace_back(input.survey.file(), index, skeleton.name).require_all_taken();
  write_others(inputs, placed, form, writer);
  for (const auto& network : skeleton.networks) {
    for (const auto& layer : network->layers()) {
      const WeightState* weight = layer->weight_state.get();
      if (std::ranges::any_of(placed, [&](const PlacedAdapter& one) { return one.by_weight().contains(weight); }))
        write_layer(weight, inputs, placed, form, writer);
    }
  }
}

std::set<std::string> naming_of(const Skeleton& skeleton, AdapterForm form) {
  std::set<std::string> names;
  for (const auto& network : skeleton.networks) {
    for (const auto& layer : network->layers()) {
      const std::string order = site_of(*network, *layer, at::kCPU).rows.halves_swapped ? " swapped" : "";
      for (const auto& [path, features] : layer->parts) {
        names.insert(concat(form == AdapterForm::kohya ? kohya_key(*network, *layer) : diffusers_key(*network, path),
                            " ", features, order));
      }
    }
  }
  return names;
}

}  // namespace gesso
