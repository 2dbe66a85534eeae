// The end of an import: the config's text, its check, and the report.

#include <set>

#include "config/config.h"
#include "config/schema.h"
#include "import/import.h"
#include "util/text.h"

namespace gesso::import {
namespace {

constexpr std::array fate_names{"", "not needed", "carried over", "unsupported"};

/// A comment must stay on its line, whatever the source's keys are called.
std::string one_line(std::string text) {
  std::ranges::replace_if(text, [](unsigned char letter) { return letter < ' ' || letter == 0x7f; }, ' ');
  return text;
}

/// Keys that share a remark share a line.
std::vector<std::string> grouped(const Json& report, Fate fate) {
  Json by_remark = Json::object();
  for (const Json& key : report["keys"]) {
    if (key["fate"] == fate_names.at(static_cast<size_t>(fate)))
      by_remark[key["remark"].get<std::string>()].push_back(
          concat(key["key"].get<std::string>(), key["stated"] ? "" : " (its default)"));
  }
  std::vector<std::string> lines;
  for (const auto& [remark, keys] : by_remark.items()) lines.push_back(one_line(concat(join(keys), ": ", remark)));
  return lines;
}

}  // namespace

void Import::settle(SourceKey& key) const {
  const Setting setting(key);
  if (!setting.has_value()) return setting.not_needed("not set");
  const auto reason = [&](const Json& table) -> std::string {
    for (const auto& [why, patterns] : table.items()) {
      if (matches(patterns, key.name)) return why;
    }
    return "";
  };
  if (matches(model_.value("ignores", ""), key.name))
    return setting.not_needed(concat("not used for ", model_["name"].get<std::string>()));
  if (const std::string why = reason(rules_["not_needed"]); !why.empty()) return setting.not_needed(why);
  if (!setting.is_on()) return setting.not_needed("off");
  const Json neutral = dotted(rules_["neutral"]).value(key.name, Json());
  if (!neutral.is_null() && !key.value.is_structured() &&
      (neutral.is_number() ? setting.number() == neutral : neutral == setting.word()))
    return setting.not_needed("at a value that changes nothing");
  const std::string why = reason(rules_["unsupported"]);
  setting.unsupported(why.empty() ? "Gesso has no such setting, and trains without it" : why);
}

void Import::require(const std::string& key, Json stand_in) {
  if (!value(key).is_null()) return;
  entries_.emplace_back(key, Entry{.value = std::move(stand_in), .comment = "not in the source"});
  to_check_.push_back(key + " is not in the source. Fill it in");
}

void Import::add_missing_parts() {
  if (count_of("data") == 0) add_dataset();
  require("model.path", "MODEL");
  for (int64_t i = 0; i < count_of("data"); ++i) {
    require(concat("data.", i, ".path"), "PICTURES");
    if (model_.value("inputs", "") == "required") require(concat("data.", i, ".inputs"), Json::array({"INPUTS"}));
  }
}

/// A denoiser's own file holds neither the other parts, nor a mark of distillation.
void Import::complete_single_file() {
  if (!matches("*.safetensors *.sft *.gguf", value("model.path"))) return;
  for (const std::string& part : split(model_.value("separate_parts", ""), " ")) {
    if (value("model." + part).is_null())
      to_check_.push_back(concat("model.", part, " is not in the source, and a denoiser's own file needs it. Add it"));
  }
  if (!model_shows("turbo")) return;
  entries_.emplace_back("model.distilled", Entry{.value = true, .comment = "the model's name"});
  to_check_.emplace_back(
      "model.distilled is true, because the model is named as a turbo one. Remove that if it is not");
}

void Import::finish() {
  for (SourceKey& key : keys_) {
    if (key.stated && key.fate == Fate::open) settle(key);
  }
  add_missing_parts();
  complete_single_file();
  const std::string text = toml();
  try {
    load_config(Document(folder_ / "gesso.toml", text), catalog_, Need::settings);
  } catch (const Error& error) {
    const std::string what = error.what();
    const std::string fault = what.substr(what.find(": ", what.find("gesso.toml")) + 2);
    std::vector<std::string> origins;
    for (const auto& [key, entry] : entries_) {
      if (fault.find(key + " ") != std::string::npos) origins.push_back(entry.comment);
    }
    fail(fault, origins.empty() ? "" : " That comes from " + join(origins, " and ") + ".");
  }
}

void Import::write_table(std::ostream& out, const std::string& name, const std::string& prefix) const {
  std::vector<std::pair<std::string, Entry>> own;
  for (const auto& [key, entry] : entries_) {
    if (key.starts_with(prefix)) own.emplace_back(key.substr(prefix.size()), entry);
  }
  const auto& options = host_options(name);
  std::ranges::stable_sort(own, {},
                           [&](const auto& one) { return std::ranges::find(options, one.first, &Option::name); });
  if (!own.empty()) out << (counts_.contains(name) ? "\n[[" + name + "]]\n" : "\n[" + name + "]\n");
  for (const auto& [key, entry] : own) {
    out << key << " = " << toml_value(entry.value) << (entry.comment.empty() ? "" : "  # ") << one_line(entry.comment)
        << '\n';
  }
}

std::string Import::toml() const {
  std::ostringstream out;
  out << "# Imported from " << one_line(file_.filename()) << " (" << rules_["name"].get<std::string>()
      << "). Each comment names the setting that a value came from.\n";
  for (const auto& [title, lines] :
       {std::pair("To check", to_check_), {"Unsupported", grouped(report(), Fate::unsupported)}}) {
    if (!lines.empty()) out << "#\n# " << title << ":\n";
    for (const std::string& line : lines) out << "#   " << one_line(line) << '\n';
  }
  out << "version = " << config_version << '\n';
  for (const TableSchema& table : host_schema()) {
    if (!table.repeats) write_table(out, table.name, table.name + ".");
    for (int64_t i = 0; i < count_of(table.name); ++i) write_table(out, table.name, concat(table.name, ".", i, "."));
  }
  return out.str();
}

// It never holds a value of the source's that was not carried over, since some of those are secrets.
Json Import::report() const {
  Json keys = Json::array();
  std::set<std::string> defaults;
  for (const SourceKey& key : keys_) {
    if (!key.stated && (key.fate < Fate::carried || !defaults.insert(key.label()).second)) continue;
    Json targets = Json::object();
    for (const std::string& target : key.targets) targets[target] = target == "sample.prompts" ? Json() : value(target);
    keys.push_back({{"key", key.label()},
                    {"fate", fate_names.at(static_cast<size_t>(key.fate))},
                    {"stated", key.stated},
                    {"targets", targets},
                    {"remark", key.remark}});
  }
  return {{"trainer", rules_["name"]}, {"keys", keys}, {"to_check", to_check_}};
}

std::string report_text(const Json& report) {
  std::vector<std::string> carried;
  for (const Json& key : report["keys"]) {
    if (key["fate"] != fate_names.at(static_cast<size_t>(Fate::carried))) continue;
    std::vector<std::string> targets;
    for (const auto& [name, value] : key["targets"].items())
      targets.push_back(value.is_null() ? name : concat(name, " = ", toml_value(value)));
    const std::string remark = key["remark"];
    carried.push_back(concat(key["key"].get<std::string>(), key["stated"] ? "" : " (its default)", " -> ",
                             join(targets), remark.empty() ? "" : "; ", remark));
  }
  std::string text;
  for (const auto& [title, lines] : {std::pair("Carried over", carried),
                                     {"Not needed", grouped(report, Fate::not_needed)},
                                     {"Unsupported", grouped(report, Fate::unsupported)},
                                     {"To check", report["to_check"]}}) {
    if (!lines.empty()) text += concat(title, "\n  ", join(lines, "\n  "), "\n");
  }
  return text;
}

}  // namespace gesso::import
