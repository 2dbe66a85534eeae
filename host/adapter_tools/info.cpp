#include <iomanip>

#include "adapter_tools/metadata.h"
#include "adapter_tools/recognition.h"
#include "config/components.h"
#include "memory/device.h"
#include "util/printable.h"
#include "util/text.h"

namespace gesso {
namespace {

/// The commonest first.
template <class Key>
std::vector<std::pair<Key, int64_t>> by_count(const std::map<Key, int64_t>& counts) {
  std::vector<std::pair<Key, int64_t>> sorted(counts.begin(), counts.end());
  std::ranges::stable_sort(sorted, std::greater(), &std::pair<Key, int64_t>::second);
  return sorted;
}

Json tags_in(const Metadata& metadata) {
  constexpr size_t most = 20;
  std::map<std::string, int64_t> counts;
  for (const nlohmann::json& folder : json_in(metadata, "ss_tag_frequency")) {
    if (!folder.is_object()) continue;
    for (const auto& [tag, count] : folder.items()) {
      if (count.is_number_unsigned()) counts[std::string(trim(tag))] += count.get<uint32_t>();
    }
  }
  Json tags = Json::array();
  for (const auto& [tag, count] : by_count(counts)) {
    if (tags.size() < most) tags.push_back({{"tag", tag}, {"count", count}});
  }
  return tags;
}

void add_family(Json& info, const Survey& survey, Catalog& catalog) {
  const Recognition recognition(catalog);
  const Recognition::Candidates candidates = recognition.candidates(survey);
  const std::vector<std::string> families = families_in(candidates);
  info["family"] = families.size() == 1 ? Json(families[0]) : Json();
  info["families"] = families;
  info["release"] = !candidates.empty() && candidates[0].is_exact() ? Json(describe(candidates)) : Json();
  info["networks"] = candidates.empty() ? Json::object() : Json(candidates[0].fit.by_folder);
}

void add_layers(Json& info, const Survey& survey) {
  std::map<std::string, int64_t> kinds;
  std::map<std::pair<int64_t, float>, int64_t> ranks;  // files hold alpha in fp32 at best
  for (const Survey::Layer& layer : survey.layers()) {
    if (!layer.kind.empty()) ++kinds[layer.kind];
    if (const auto& own = layer.rank)
      ++ranks[{own->rank, static_cast<float>(own->scale * static_cast<double>(own->rank))}];
  }
  std::vector<std::string> names;
  for (const auto& [name, count] : by_count(kinds)) names.push_back(name);
  info["kind"] = names.empty() ? "difference" : join(names, " + ");
  info["form"] = survey.is_in_kohyas_form() ? "kohya" : "diffusers";
  info["layers"] = survey.layers().size();
  info["rank"] = ranks.empty() ? Json() : Json(ranks.rbegin()->first.first);
  info["ranks"] = Json::array();
  for (const auto& [own, layers] : by_count(ranks))
    info["ranks"].push_back({{"rank", own.first}, {"alpha", own.second}, {"layers", layers}});
  const auto can_stay = [](const Survey::Layer& layer) { return layer.is_low_rank || layer.is_difference; };
  info["resizable"] = survey.fault().empty() && !ranks.empty() && std::ranges::all_of(survey.layers(), can_stay);
  info["unread"] = survey.fault().empty() ? Json() : Json(survey.fault());
}

std::string family_text(const Json& info) {
  const auto families = info["families"].get<std::vector<std::string>>();
  if (families.empty()) return "unknown: no family has these layers";
  return concat(join(families, " or "),
                info["release"].is_null() ? "" : concat(", with the sizes of ", info["release"].get<std::string>()));
}

/// Thumbnails and lists of tags run to pages, which --json has whole.
std::string shortened(const std::string& text) { return cut_short(text, 160, "..."); }

}  // namespace

Json adapter_info(const fs::path& file, Catalog& catalog) {
  const Survey survey(file, adapter_kinds(catalog));
  const Metadata& metadata = survey.file().contents().metadata();
  int64_t parameters = 0;
  for (const auto& [key, tensor] : survey.file().contents().tensors())
    parameters += tensor.dim() > 0 ? tensor.numel() : 0;
  Json info{{"file", file.string()},
            {"bytes", fs::file_size(file)},
            {"dtype", name_of(survey.type())},
            {"parameters", parameters}};
  add_layers(info, survey);
  add_family(info, survey, catalog);
  const auto trigger = metadata.find("modelspec.trigger_phrase");
  info["trigger"] = trigger != metadata.end() ? Json(trigger->second) : Json();
  info["tags"] = tags_in(metadata);
  info["metadata"] = metadata;
  return info;
}

std::string adapter_info_text(const Json& info) {
  std::ostringstream text;
  const auto row = [&](const std::string& label, const std::string& value, int width = 10) {
    if (!value.empty()) text << std::left << std::setw(width) << printable(label) + " " << printable(value) << '\n';
  };
  const auto word = [&](const char* key) { return info[key].is_null() ? "" : info[key].get<std::string>(); };
  std::vector<std::string> networks;
  std::vector<std::string> ranks;
  std::vector<std::string> tags;
  for (const auto& [folder, count] : info["networks"].items())
    networks.push_back(concat(count.get<int64_t>(), " in ", folder));
  for (const Json& one : info["ranks"]) {
    ranks.push_back(concat(one["rank"].get<int64_t>(), " (alpha ", one["alpha"].get<double>(), ") in ",
                           counted(one["layers"], "layer")));
  }
  for (const Json& one : info["tags"])
    tags.push_back(concat(shortened(one["tag"]), " (", one["count"].get<int64_t>(), ")"));

  row("File", concat(word("file"), ": ", format_bytes(info["bytes"]), ", ", counted(info["parameters"], "parameter"),
                     " in ", word("dtype")));
  row("Kind", concat(word("kind"), ", in ", word("form") == "kohya" ? "kohya's" : "diffusers'", " form"));
  row("Family", family_text(info));
  row("Layers", concat(info["layers"].get<int64_t>(), networks.empty() ? "" : ": ", join(networks)));
  row("Ranks", join_some(ranks, 8));
  row("Trigger", info["trigger"].is_null() ? "none is stated" : shortened(word("trigger")));
  row("Tags", join_some(tags, 10));
  row("Unread", word("unread"));
  if (!info["metadata"].empty()) text << "\nMetadata\n";
  for (const auto& [key, value] : info["metadata"].items()) row("  " + shortened(key), shortened(value), 34);
  return std::move(text).str();
}

}  // namespace gesso
