#include "checkpoint/job.h"

#include <set>

#include "files/digest.h"
#include "util/text.h"

namespace gesso {
namespace {

constexpr size_t sample_size = 256;
constexpr size_t digest_digits = 12;
constexpr int64_t a_few = 10;

std::set<std::string> learned_images(const Plan& plan) {
  std::set<std::string> digests;
  for (const Image& image : plan.data.manifest.images) {
    if (!image.dataset->regularize) digests.insert(image.digest.substr(0, digest_digits));
  }
  return digests;
}

/// The values of one key in the datasets that are to be learned, without the empty ones.
std::set<std::string> in_datasets(const Json& settings, const char* key) {
  std::set<std::string> values;
  for (const Json& dataset : settings.at("data")) {
    if (!dataset.value("regularize", false) && dataset.contains(key)) values.insert(dataset.value(key, ""));
  }
  values.erase("");
  return values;
}

std::string listed(const std::set<std::string>& values) {
  return values.empty() ? "none" : join_some({values.begin(), values.end()}, 3);
}

/// An older checkpoint has one digest of all its images, and their folders, which may have moved.
std::optional<std::string> other_folders(const RunState& saved, const std::string& data, const Plan& plan) {
  if (saved.data == data) return std::nullopt;
  const std::set<std::string> before = in_datasets(saved.settings, "path");
  const std::set<std::string> now = in_datasets(plan.config.settings, "path");
  for (const fs::path old : before) {
    const auto is_it = [&](const fs::path& one) {
      return one == old || (one.filename() == old.filename() && !fs::exists(old));
    };
    if (std::ranges::any_of(now, is_it)) return std::nullopt;
  }
  return concat("its images were in ", listed(before), " and are now in ", listed(now));
}

std::optional<std::string> other_images(const Job& saved, const Plan& plan) {
  const std::set<std::string> now = learned_images(plan);
  const auto found = std::ranges::count_if(saved.sample, [&](const std::string& one) { return now.contains(one); });
  const int64_t kept = std::llround(static_cast<double>(saved.images) * static_cast<double>(found) /
                                    static_cast<double>(saved.sample.size()));
  if (2 * kept > saved.images && std::ssize(now) - kept <= std::max(kept, a_few)) return std::nullopt;
  return concat("it was trained on ", counted(saved.images, "image"), ", of which ", kept, " are among today's ",
                now.size());
}

// A model that is not here would have to be downloaded to be compared.
std::optional<std::string> other_model(const RunState& saved, const Plan& plan, const OpenedModel& opened) {
  const std::string before = saved.settings.at("model").value("path", "");
  if (before == plan.config.model) return std::nullopt;
  if (opened.source().is_local(opened.network(Role::denoiser).spec.folder) && model_digest(opened) == saved.model)
    return std::nullopt;
  return concat("its model was ", before, " and is now ", plan.config.model);
}

/// A side network may start from a folder.
std::string start_digest(const fs::path& path) {
  return sampled_digest(fs::is_directory(path) ? read_part_header(path).files : std::vector{path});
}

std::optional<std::string> other_start(const RunState& saved, const Plan& plan) {
  if (plan.config.adapter.init_from.empty()) return std::nullopt;
  const fs::path& now = plan.config.adapter.init_from;
  const fs::path before = saved.settings.at("adapter").value("init_from", "");
  if (saved.job.start.empty() ? before.filename() == now.filename() : saved.job.start == start_digest(now))
    return std::nullopt;
  return concat("it did not start from what adapter.init_from (", now.string(), ") holds");
}

std::optional<std::string> other_trigger(const RunState& saved, const Plan& plan) {
  const std::set<std::string> before = in_datasets(saved.settings, "trigger");
  const std::set<std::string> now = in_datasets(plan.config.settings, "trigger");
  if (std::ranges::includes(now, before)) return std::nullopt;
  return concat("its trigger was ", listed(before), " and is now ", listed(now));
}

}  // namespace

Job job_of(const Plan& plan) {
  const std::set<std::string> digests = learned_images(plan);
  Job job{.images = std::ssize(digests)};
  std::copy_n(digests.begin(), std::min(digests.size(), sample_size), std::back_inserter(job.sample));
  if (!plan.config.adapter.init_from.empty()) job.start = start_digest(plan.config.adapter.init_from);
  return job;
}

std::string model_digest(const OpenedModel& opened) {
  return sampled_digest(opened.source().weights(opened.network(Role::denoiser).spec).files);
}

std::vector<std::string> signs_of_another_job(const RunState& saved, const std::string& data, const Plan& plan,
                                              const OpenedModel& opened) {
  std::vector<std::string> signs;
  for (const auto& sign : {saved.job.sample.empty() ? other_folders(saved, data, plan) : other_images(saved.job, plan),
                           other_model(saved, plan, opened), other_start(saved, plan), other_trigger(saved, plan)}) {
    if (sign) signs.push_back(*sign);
  }
  return signs;
}

}  // namespace gesso
