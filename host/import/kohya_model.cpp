// Which model and method a job of kohya's is for. A config file does not name its script, and keeps the keys of the
// jobs that it was copied from, so the evidence is weighed in order.

#include "import/kohya.h"
#include "import/reading.h"
#include "util/text.h"

namespace gesso::import {
namespace {

constexpr std::array firm_evidence{"methods", "files", "names", "scripts", "signs", "nicknames", "hints"};
constexpr std::array weak_evidence{"leftovers", "guesses"};

std::string name_of(const Json& model) { return model.at("name"); }

template <size_t Count>
Json first_shown(const Import& out, const Json& stated, const std::array<const char*, Count>& kinds) {
  for (const char* evidence : kinds) {
    if (Json model = out.model_shown(stated, evidence); !model.is_null()) return model;
  }
  return nullptr;
}

/// The script is what really ran, so only the model's files can contradict it.
Json reconciled(Import& out, const Json& stated, const Json& model) {
  Json by_script = out.model_shown(stated, "scripts");
  if (by_script.is_null() || by_script == model || model.contains("refusal")) return model;
  const std::string script = concat(stated["script"].get<std::string>(), " is for ", name_of(by_script));
  if (out.model_shown(stated, "files") == model) {
    fail(script, ", but pretrained_model_name_or_path holds ", name_of(model), ". Change the script or the model.");
  }
  out.point_out(concat(script, ", but the model's name is that of ", name_of(model)));
  return by_script;
}

}  // namespace

bool is_kohya_script(const std::string& script) { return matches(Import::rules_of("kohya")["scripts"], script); }

bool identify_kohya_model(Import& out, Json& stated, const fs::path& file) {
  SourceKey written{.name = "pretrained_model_name_or_path",
                    .value = stated.value("pretrained_model_name_or_path", Json())};
  const std::string path = Setting(written).has_value() ? Setting(written).text() : "";
  const std::vector<std::string> parts = split(portable_path(path), "/");
  stated["model"] = parts.empty() ? "" : parts.back();
  stated["folder"] = parts.size() < 2 ? "" : parts[parts.size() - 2];
  stated["file"] = file.filename().string();
  const std::string files = path.empty() ? "" : out.family_in_files(path);
  stated["files"] = files;

  Json model = first_shown(out, stated, firm_evidence);
  const bool is_sure = !model.is_null();
  if (!is_sure) model = first_shown(out, stated, weak_evidence);
  model = reconciled(out, stated, model.is_null() ? out.rules()["models"][0] : model);
  if (model.contains("refusal")) {
    const std::string reason = model["refusal"];
    fail(reason.empty() ? files : reason, " ", out.rules()["trained"].get<std::string>());
  }
  out.set_model(std::move(model));
  return is_sure;
}

}  // namespace gesso::import
