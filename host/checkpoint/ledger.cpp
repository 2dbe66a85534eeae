#include "checkpoint/ledger.h"

#include <algorithm>
#include <map>

#include "util/json.h"
#include "util/text.h"

namespace gesso {
namespace {

bool stays_inside(const std::string& name) {
  const auto is_plain = [](const fs::path& part) { return !part.empty() && part != "." && part != ".."; };
  const fs::path path(name);
  return !name.empty() && name.find('\0') == std::string::npos && path.is_relative() &&
         std::ranges::all_of(path, is_plain);
}

std::optional<LedgerItem> parse_line(const std::string& line) {
  try {
    const Json entry = parse_json_or_null(line);
    if (!entry.is_object()) return std::nullopt;
    const std::string name = entry.at("path");
    const bool managed =
        name.starts_with("checkpoints/") || name.starts_with("exports/") || name.starts_with("samples/");
    if (!managed || !stays_inside(name) || !entry.at("step").is_number_integer()) return std::nullopt;
    LedgerItem item{.step = entry["step"], .name = name};
    if (entry.contains("files")) item.files = entry["files"].get<std::vector<std::string>>();
    return !item.files || std::ranges::all_of(*item.files, stays_inside) ? std::optional(item) : std::nullopt;
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

}  // namespace

std::string ledger_line(const LedgerItem& item) {
  Json line{{"step", item.step}, {"path", item.name.string()}};
  if (item.files) line["files"] = *item.files;
  return to_text(line) + "\n";
}

std::vector<LedgerItem> parse_ledger(std::string_view text) {
  std::vector<LedgerItem> items;
  std::map<std::string, size_t> places;
  for (const std::string& line : split(text, "\n")) {
    auto item = parse_line(line);
    if (!item) continue;
    const auto [place, is_new] = places.emplace(item->name, items.size());
    (is_new ? items.emplace_back() : items[place->second]) = std::move(*item);
  }
  return items;
}

}  // namespace gesso
