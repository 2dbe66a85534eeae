#pragma once

#include <gesso/options.h>

#include <map>

#include "files/paths.h"
#include "import/source.h"

namespace gesso {
class Catalog;
}

namespace gesso::import {

struct Places {
  fs::path file;                ///< the one that is imported
  fs::path folder;              ///< where the config will be
  std::vector<fs::path> roots;  ///< if there are any, paths outside them count as missing
};

/// A config in the making, from one trainer's files. That trainer's defaults, its models, and the keys that need no
/// code are in its file of rules under share/import.
class Import {
 public:
  Import(const std::string& trainer, const Places& places, Catalog& catalog);
  Import(const Import&) = delete;
  Import& operator=(const Import&) = delete;

  static Json rules_of(const std::string& trainer);
  const Json& rules() const { return rules_; }
  /// The entry of the rules' `models` that is being trained.
  const Json& model() const { return model_; }

  /// No keys but the defaults in one table of the rules.
  Keys defaults(const std::string& table, const std::string& scope = "");
  /// The same for all of the trainer's main keys, once it has chosen the model by the signs among `stated`.
  Keys defaults_for_model(const Json& stated);
  /// For a trainer that chooses by itself: the first of the models whose key `evidence` has a sign that holds, or null.
  Json model_shown(const Json& stated, const std::string& evidence) const;
  void set_model(Json model) { model_ = std::move(model); }
  /// For what a job's method adds to its model's rules.
  void amend_model(const std::string& key, Json value) { model_[key] = std::move(value); }
  /// Whether one of the signs under a key of the chosen model's holds. They may test `file`, the last part of
  /// model.path.
  bool model_shows(const std::string& evidence) const;
  /// The same for any signs.
  bool job_shows(const std::string& signs) const;
  /// The family of the model at a path, or the message that says why it has none. Empty if it is not on this machine.
  std::string family_in_files(const std::string& written) const;

  void set(const std::string& key, Json value, const Setting& from, const std::string& remark = "");
  /// If it has a value; converted to the type of the host's option or, in a plugin's table, of `option`.
  void copy(const std::string& key, const Setting& from, const Option* option = nullptr);
  /// For keys where 0 means that they are not set.
  void copy_if_on(const std::string& key, const Setting& from);
  /// Notes that `from` has a part in a key that is set.
  static void credit(const std::string& key, const Setting& from);
  /// Null if it is not set.
  Json value(const std::string& key) const;

  /// Adds a line to those that the user should check.
  void point_out(const std::string& line);
  /// Unless the key is set, gives it a stand-in that the user must replace.
  void require(const std::string& key, Json stand_in);

  /// A path that is not there is kept, and pointed out.
  void copy_path(const std::string& key, const Setting& from);
  /// What that would write for a key.
  std::string path_for(const std::string& key, const std::string& written);
  /// Where a path leads, or nothing if that is not there.
  std::optional<fs::path> find(const std::string& written) const;
  /// A file with more settings for `target`. Failing its path, one of that name beside the imported file serves.
  std::optional<fs::path> side_file(const Setting& from, const std::string& target);

  /// The key of the next of such tables as [[data]], with a final dot.
  std::string add_table(const std::string& name) { return concat(name, ".", counts_[name]++, "."); }
  int64_t count_of(const std::string& name) const { return counts_.contains(name) ? counts_.at(name) : 0; }
  std::string add_dataset() { return add_table("data"); }
  /// It is left out, and the first of `from` reported, if it lacks the images that the model draws from.
  void add_prompt(Json prompt, const std::vector<Setting>& from);

  /// Sets the optimizer that the rules give for `name`, and its options. `arguments` lays the stated ones over
  /// defaults.
  void set_optimizer(const Setting& name, const Setting& rate, const std::function<Keys(const Keys&)>& arguments);

  /// Settles the keys that are left, and checks the config. An `Error` if Gesso would refuse it.
  void finish();
  std::string toml() const;
  /// "trainer"; "keys", each with "key", "fate", "stated", "targets" and "remark"; and "to_check", a list of texts.
  Json report() const;

 private:
  struct Entry {
    Json value;
    std::string comment;
  };

  void settle(SourceKey& key) const;
  void add_missing_parts();
  void complete_single_file();
  std::string written_form(const fs::path& path) const;
  void write_table(std::ostream& out, const std::string& name, const std::string& prefix) const;

  Json rules_, model_, stated_;
  fs::path file_, folder_;
  std::vector<fs::path> roots_;
  Catalog& catalog_;
  SourceKeys keys_;
  std::vector<std::pair<std::string, Entry>> entries_;
  std::map<std::string, int64_t> counts_;
  std::vector<std::string> to_check_;
};

/// Detects the trainer from the text of the file, which need not exist. The result is finished.
std::unique_ptr<Import> import_text(const std::string& text, const Places& places, Catalog& catalog);

/// The report, for people.
std::string report_text(const Json& report);

}  // namespace gesso::import
