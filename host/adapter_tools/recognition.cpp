#include "adapter_tools/recognition.h"

#include <gesso/log.h>

#include "config/document.h"
#include "util/embedded.h"
#include "util/text.h"

namespace gesso {
namespace {

using Candidate = Recognition::Candidate;

/// Trainers disagree on case and punctuation.
std::string letters_of(std::string text) {
  std::erase_if(text, [](unsigned char letter) { return std::isalnum(letter) == 0; });
  return ascii_lowercase(std::move(text));
}

Skeleton with_denoiser_changed(const Family& family, Skeleton skeleton, const Json& changes) {
  for (auto& network : skeleton.networks) {
    if (network->spec.role != Role::denoiser) continue;
    const auto changed = changed_network(family, network->spec.folder, to_text(changes));
    if (!changed) continue;  // another plugin has taken the family's name
    changed->adapter_paths = network->adapter_paths;
    network = changed;
  }
  return skeleton;
}

/// Keeps those with the highest score.
template <class Score>
void keep_best(Recognition::Candidates& candidates, const Score& score) {
  int64_t best = 0;
  const Recognition::Candidates all = std::exchange(candidates, {});
  for (const Candidate& one : all) best = std::max<int64_t>(best, score(one, all));
  std::ranges::copy_if(all, std::back_inserter(candidates),
                       [&](const Candidate& one) { return score(one, all) == best; });
}

int64_t most_in_family(const Candidate& one, const Recognition::Candidates& all, int64_t Outline::Fit::* count) {
  int64_t most = 0;
  for (const Candidate& other : all) {
    if (other.outline->family() == one.outline->family()) most = std::max(most, other.fit.*count);
  }
  return most;
}

}  // namespace

Recognition::Recognition(Catalog& catalog) {
  const Json known = parse_toml(std::string(embedded_file("outlines.toml").value_or("")), "outlines.toml");
  for (const auto& [name, component] : catalog.usable(kind::family)) {
    const auto& family = dynamic_cast<const Family&>(*component);
    try {
      ModelInfo info;
      const Skeleton miniature = miniature_of(family, info);
      metadata_[name] = info.metadata;
      for (Json changes : known.value(name, Json::array())) {
        const std::string release = changes.value("release", "");
        changes.erase("release");
        outlines_.emplace_back(name, release, with_denoiser_changed(family, miniature, changes));
      }
      outlines_.emplace_back(name, "", miniature);
    } catch (const Error& error) {
      log::warn(concat("Adapters for ", name, " are not recognised, since its miniature fails: ", error.what()));
    }
  }
}

bool Recognition::is_named(const std::string& family, const Metadata& metadata) const {
  const Metadata& own = metadata_.at(family);
  return std::ranges::any_of(std::array{"ss_base_model_version", "modelspec.architecture"}, [&](const char* key) {
    const std::string stated = metadata.contains(key) ? letters_of(metadata.at(key)) : "";
    return stated.starts_with(letters_of(family)) || (own.contains(key) && stated.starts_with(letters_of(own.at(key))));
  });
}

// Metadata comes after the shapes, since some trainers write the same base model into every file.
Recognition::Candidates Recognition::candidates(const Survey& survey) const {
  Candidates found;
  for (const Outline& outline : outlines_) {
    if (auto fit = outline.fit(survey)) found.push_back({&outline, std::move(*fit)});
  }
  const Metadata& metadata = survey.file().contents().metadata();
  keep_best(found, [](const Candidate& one, const Candidates&) { return one.is_exact() ? 1 : 0; });
  keep_best(found,
            [&](const Candidate& one, const Candidates&) { return is_named(one.outline->family(), metadata) ? 1 : 0; });
  keep_best(found, [](const Candidate& one, const Candidates& all) {
    return most_in_family(one, all, &Outline::Fit::proportional);
  });
  keep_best(found, [](const Candidate& one, const Candidates& all) {
    return one.fit.exact == most_in_family(one, all, &Outline::Fit::exact) ? 1 : 0;
  });
  std::ranges::stable_sort(found, {}, [](const Candidate& one) { return one.outline->weights(); });
  return found;
}

std::vector<std::string> families_in(const Recognition::Candidates& candidates) {
  std::set<std::string> names;
  for (const Candidate& one : candidates) names.insert(one.outline->family());
  return {names.begin(), names.end()};
}

std::string describe(const Recognition::Candidates& candidates) {
  std::vector<std::string> releases;
  for (const Candidate& one : candidates) {
    if (one.is_exact()) releases.push_back(one.outline->release());
  }
  return join(releases.empty() ? families_in(candidates) : releases, " or ");
}

}  // namespace gesso
