#pragma once

#include "import/import.h"

/// What each trainer's settings mean. docs/migrating.md has them as tables.
namespace gesso::import {

/// `config` has a training script's arguments, or the GUI's fields. `command` has those of a command line, which win,
/// and `launcher` those that it gives to accelerate.
struct KohyaFiles {
  Json config, command, launcher, datasets;
  std::string script;
  fs::path prompts;  ///< for a file of them that is imported alone
};

void import_kohya(Import& out, KohyaFiles files);
void import_kohya_objective(Import& out, const Keys& args, bool from_gui);
void import_kohya_datasets(Import& out, const Keys& args, Json datasets);
void import_kohya_samples(Import& out, const Keys& args, bool from_gui);

void import_simpletuner(Import& out, const Json& config, Json backends);
void import_simpletuner_datasets(Import& out, const Keys& args, Json backends);

void import_onetrainer(Import& out, const Json& config);
void import_onetrainer_concepts(Import& out, const Keys& args, const Json& concepts);

inline std::string in_epochs(const Setting& count) {
  return concat(count.integer(), count.integer() == 1 ? " epoch" : " epochs");
}

/// The side of a square with the area of "1024" or "832,1216".
int64_t side_of_area(const Setting& size);

/// "fp16" for fp16, float16 and FLOAT_16, and so on.
void copy_float_type(Import& out, const std::string& key, const Setting& from);

/// From diffusers' names. Others become the nearest, and are reported.
void copy_schedule(Import& out, const Setting& name);

/// A prompt's size, with sides that the model takes.
std::string sample_size(const Import& out, double width, double height);

/// Gesso's sampler for the source's, or "auto" if there is none.
std::string sampler_for(const Import& out, const Setting& name);

}  // namespace gesso::import
