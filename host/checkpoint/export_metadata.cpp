#include "checkpoint/export_metadata.h"

#include <gesso/version.h>

#include "data/variants.h"
#include "util/text.h"

namespace gesso {
namespace {

constexpr size_t longest_tag = 300, most_tag_bytes = 64 << 10;

/// By dataset and tag.
using TagCounts = std::map<std::pair<std::string, std::string>, int64_t>;

/// The commonest that fit.
nlohmann::json tag_frequency(const TagCounts& counts) {
  std::vector<const TagCounts::value_type*> ranked;
  ranked.reserve(counts.size());
  for (const auto& entry : counts) ranked.push_back(&entry);
  std::ranges::stable_sort(ranked, std::greater(), [](const auto* entry) { return entry->second; });
  auto frequency = nlohmann::json::object();
  for (size_t bytes = 2; const auto* entry : ranked) {
    const auto& [dataset, tag] = entry->first;
    bytes +=
        concat(to_text(tag), ":", entry->second, ",").size() + (frequency.contains(dataset) ? 0 : dataset.size() + 5);
    if (bytes > most_tag_bytes) break;
    frequency[dataset][tag] = entry->second;
  }
  return frequency;
}

std::set<std::string> tags_of(const Image& image) {
  std::set<std::string> tags;
  for (const std::string& caption : whole_captions(image)) {
    for (std::string& tag : split(caption, ",")) {
      if (tag.size() <= longest_tag) tags.insert(std::move(tag));
    }
  }
  return tags;
}

std::string trigger_phrase(const Config& config) {
  std::vector<std::string> phrases;
  const auto add = [&](const std::string& phrase) {
    if (!phrase.empty() && std::ranges::count(phrases, phrase) == 0) phrases.push_back(phrase);
  };
  for (const Dataset& dataset : config.data) add(dataset.regularize ? "" : dataset.captions.trigger);
  for (const NewWord& word : config.words) add(word.token);
  return join(phrases);
}

}  // namespace

Metadata model_metadata(const Config& config, const ModelInfo& info, const std::vector<RankCount>& ranks,
                        int64_t step) {
  const int64_t resolution = config.data[0].largest_resolution(info.resolution);
  Metadata metadata{{"format", "pt"},
                    {"software", "Gesso " GESSO_VERSION},
                    {"modelspec.sai_model_spec", "1.0.1"},
                    {"modelspec.title", config.output.name},
                    {"modelspec.resolution", concat(resolution, "x", resolution)},
                    {"ss_resolution", concat("(", resolution, ", ", resolution, ")")},
                    {"ss_output_name", config.output.name},
                    {"ss_sd_model_name", fs::path(config.model).filename()},
                    {"ss_optimizer", config.optimizer.name},
                    {"ss_lr_scheduler", config.scheduler.name},
                    {"ss_learning_rate", concat(config.rates.peak)},
                    {"ss_seed", concat(config.train.seed)},
                    {"ss_steps", concat(step)}};
  if (const std::string phrase = trigger_phrase(config); !phrase.empty()) metadata["modelspec.trigger_phrase"] = phrase;
  metadata.insert(info.metadata.begin(), info.metadata.end());
  if (!config.trains(Trainable::Kind::adapter)) {
    metadata.erase("ss_network_module");
    return metadata;
  }
  metadata["modelspec.architecture"] += "/lora";
  if (!ranks.empty())
    metadata.insert({{"ss_network_dim", concat(ranks[0].rank)}, {"ss_network_alpha", concat(ranks[0].alpha)}});
  const Chosen<AdapterKind>& kind = config.adapter.kind;
  for (const auto& [key, value] : kind.component->traits(kind.options).metadata) metadata[key] = value;
  if (config.adapter.lr_ratio != 1) {
    Json arguments = parse_json_or_null(metadata["ss_network_args"]);
    if (!arguments.is_object()) arguments = Json::object();
    arguments["loraplus_lr_ratio"] = concat(config.adapter.lr_ratio);
    metadata["ss_network_args"] = to_text(arguments);
  }
  return metadata;
}

// kohya's keys are the names of folders, and these are "data.0" and so on.
Metadata dataset_metadata(const DataPlan& data) {
  TagCounts tags;
  Json datasets = Json::object();
  for (const Image& image : data.manifest.images_once()) {
    const std::string& dataset = image.dataset->key;
    if (image.repeats == 0 || image.dataset->regularize) continue;
    for (const std::string& tag : tags_of(image)) ++tags[{dataset, tag}];
    Json& own = datasets.emplace(dataset, Json::object()).first.value();
    own = {{"n_repeats", std::max(image.repeats, own.value("n_repeats", int64_t{0}))},
           {"img_count", own.value("img_count", int64_t{0}) + 1}};
  }
  Json buckets = Json::object();
  for (int64_t number = 0; const auto& [size, count] : data.buckets())
    buckets[concat(number++)] = {{"resolution", {size.width, size.height}}, {"count", count}};
  return {{"ss_num_train_images", concat(data.order.samples())},
          {"ss_tag_frequency", to_text(tag_frequency(tags))},
          {"ss_dataset_dirs", to_text(datasets)},
          {"ss_bucket_info", to_text({{"buckets", buckets}})}};
}

Metadata export_metadata(const Plan& plan, const ModelInfo& info, Metadata of_dataset, int64_t step) {
  Metadata metadata = model_metadata(plan.config, info, plan.forecast.work.ranks, step);
  metadata.merge(of_dataset);
  metadata["ss_epoch"] = concat(plan.data.order.epoch(step));
  return metadata;
}

}  // namespace gesso
