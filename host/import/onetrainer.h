#pragma once

#include <map>

#include "import/trainers.h"

namespace gesso::import::onetrainer {

/// A config or a concept of any version. Keys are found by today's names, and reported by those that the file has.
class Settings {
 public:
  /// `migrated` is from onetrainer_versions.h.
  Settings(const Keys& defaults, const std::string& scope, const Json& migrated);

  Setting operator[](const std::string& name) const;
  void dismiss(const std::string& patterns, const std::string& why) const;
  /// The optimizer's options, over its defaults.
  Keys with_options(Keys defaults);
  /// Gives the renamed keys that no code has read what the rules say of today's names.
  void settle_renamed(const Import& out) const;

 private:
  Keys defaults_;
  std::map<std::string, Setting> stated_;
  std::map<std::string, Json> options_;  ///< by what the file puts before their names
};

/// The rates that the source trains at, before scaling. Nothing for what stays as it is.
struct Rates {
  std::optional<Setting> denoiser, encoders, embeddings;
};

void refuse_others(const Import& out, const Json& stated);
/// Their rate, if any is trained.
std::optional<Setting> import_embeddings(Import& out, const Settings& args);
Rates import_model(Import& out, const Settings& args);
void import_rates(Import& out, Settings& args, const Rates& rates);
void import_objective(Import& out, const Settings& args);
/// Returns how many of OneTrainer's epochs one of Gesso's holds.
int64_t import_concepts(Import& out, const Settings& args, const Json& concepts);

}  // namespace gesso::import::onetrainer
