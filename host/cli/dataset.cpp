#include <gesso/log.h>

#include <iostream>

#include "cli/commands.h"
#include "data/review.h"
#include "trainables/trainables.h"
#include "util/printable.h"
#include "util/text.h"

namespace gesso {
namespace {

Json review_json(const Review& review) {
  Json counts;
  for (const char* name : Problem::names) counts[name] = 0;
  Json listed = Json::array();
  for (const auto& [image, problems] : review.images) {
    for (const Problem& problem : problems) ++counts[Problem::names.at(problem.kind)].get_ref<int64_t&>();
    if (!problems.empty()) listed.push_back({{"path", image.path.string()}, {"problems", problems_json(problems)}});
  }
  Json excluded = Json::array();
  for (const auto& [path, reason] : review.excluded) excluded.push_back({{"path", path.string()}, {"reason", reason}});
  return {{"images", review.images.size()}, {"counts", counts}, {"with_problems", listed}, {"excluded", excluded}};
}

void print(const Review& review) {
  const auto name = [here = fs::current_path()](const fs::path& path) {
    const fs::path relative = path.lexically_relative(here);
    return (*relative.begin() == ".." ? path : relative).string();
  };
  const auto section = [](const char* title, const std::vector<std::string>& lines) {
    if (lines.empty()) return;
    std::cout << title << " (" << lines.size() << ")\n";
    for (const std::string& line : lines) std::cout << "  " << printable(line) << '\n';
    std::cout << '\n';
  };
  std::array<std::vector<std::string>, Problem::titles.size()> by_kind;
  int64_t with_problems = 0;
  for (const auto& [image, problems] : review.images) {
    with_problems += problems.empty() ? 0 : 1;
    for (const auto& [kind, detail, original] : problems) {
      const std::string more = original.empty() ? detail : "of " + name(original);
      by_kind.at(kind).push_back(concat(name(image.path), more.empty() ? "" : ": ", more));
    }
  }
  for (size_t kind = 0; kind < by_kind.size(); ++kind) section(Problem::titles.at(kind), by_kind.at(kind));
  std::vector<std::string> excluded;
  std::ranges::transform(review.excluded, std::back_inserter(excluded),
                         [&](const ExcludedFile& file) { return concat(name(file.path), ": ", file.reason); });
  section("Excluded or damaged", excluded);
  std::cout << counted(std::ssize(review.images), "image") << ", "
            << (with_problems == 0 ? "none" : std::to_string(with_problems)) << " with a problem.\n";
}

}  // namespace

void dataset_command(const Arguments& arguments, Catalog& catalog) {
  const Config config = config_from(arguments, catalog, Need::model);
  if (config.data.empty())
    fail("The config has no dataset. Add [[data]], and under it path = \"the folder of images\".");
  const Review review = review_datasets(config, open_model(config));
  if (!review.warning.empty()) log::warn(review.warning);
  arguments.json ? void(std::cout << to_text(review_json(review), 2) << '\n') : print(review);
}

}  // namespace gesso
