#pragma once

#include "import/trainers.h"

/// The parts of the import from kohya's sd-scripts and its GUI.
namespace gesso::import {

struct KohyaJob {
  enum Method : uint8_t { adapter, whole_model, inversion, controlnet };

  Keys args;
  bool from_gui = false;
  Method method = adapter;
};

/// Whether sd-scripts has a training script of that name.
bool is_kohya_script(const std::string& script);
/// Chooses among the rules' models, or refuses. `stated` has the arguments, and "script" if that is known, and gains
/// what else signs may test. False if the choice is a guess.
bool identify_kohya_model(Import& out, Json& stated, const fs::path& file);

/// Whether the model's scripts read an argument.
bool kohya_reads(const Import& out, const std::string& name);
/// An argument, or the field that the GUI has for it under this model's prefix.
Setting kohya_argument(const Import& out, const Keys& args, const std::string& name);

/// Keys such as optimizer_args, which hold more keys.
Keys inner_keys(const Keys& outer, const Setting& list, const std::string& target);

/// Returns the keys of network_args.
Keys import_kohya_adapter(Import& out, const KohyaJob& job);
void import_kohya_rates(Import& out, const KohyaJob& job, const Keys& network);
void import_kohya_objective(Import& out, const KohyaJob& job);
void import_kohya_datasets(Import& out, const KohyaJob& job, Json datasets);
void import_kohya_samples(Import& out, const KohyaJob& job);

}  // namespace gesso::import
