#pragma once

#include "import/import.h"

/// What each trainer's settings mean. docs/migrating.md has them as tables.
namespace gesso::import {

/// The file that is imported, as far as it can be read without knowing its trainer.
struct Input {
  fs::path file;
  std::string text;
  Json settings;         ///< of a JSON, TOML or YAML file
  std::string script;    ///< of a command line: the file name of its training script
  Json flags, launcher;  ///< the arguments of that script, and those of accelerate or torchrun
};

/// Whether a table, or any in a list of them, has a key that matches. Inner tables' keys are dotted.
bool has_any(const Json& table, const std::string& patterns);

/// Each trainer says whether an input is its own. They are asked in this order.
bool is_ai_toolkit(const Input& input);
bool is_diffusers(const Input& input);
bool is_musubi(const Input& input);
bool is_simpletuner(const Input& input);
bool is_onetrainer(const Input& input);
bool is_kohya(const Input& input);

void import_ai_toolkit(Import& out, const Input& input);
void import_diffusers(Import& out, const Input& input);
void import_musubi(Import& out, const Input& input);
void import_simpletuner(Import& out, const Input& input);
void import_onetrainer(Import& out, const Input& input);
void import_kohya(Import& out, const Input& input);

inline std::string in_epochs(const Setting& count) {
  return concat(count.integer(), count.integer() == 1 ? " epoch" : " epochs");
}

/// The side of a square with the area of "1024" or "832,1216".
int64_t side_of_area(const Setting& size);

/// Without buckets a trainer crops every image to `size`, which Gesso does if that is a square.
void copy_buckets(Import& out, const std::string& data, const Setting& buckets, const Setting& size);

/// The distinct ones among `sides`, as many as one dataset takes. Returns the others.
std::vector<double> set_resolutions(Import& out, const std::string& data, const std::vector<double>& sides,
                                    const Setting& from);

/// If `choice` is on, or names Weights & Biases among its trackers. `usual` is the project where none is named.
void copy_wandb(Import& out, const Setting& choice, const Setting& project, const std::string& usual);

/// For a flag that keeps all metadata out of the exports.
void copy_no_metadata(Import& out, const Setting& flag);

/// LoRA+, once the adapter and the optimizer are set. Returns whether it is in use.
bool copy_lr_ratio(Import& out, const Setting& ratio);

/// "fp16" for fp16, float16 and FLOAT_16, and so on.
void copy_float_type(Import& out, const std::string& key, const Setting& from);

/// From diffusers' names. Others become the nearest, and are reported.
void copy_schedule(Import& out, const Setting& name);

/// Sets objective.shift to the model's rule for a shift by the image's size, which is FLUX.1's unless the rules say so.
void copy_dynamic_shift(Import& out, const Setting& from);

/// The usual CFG scale, for a trainer that may add its scale times the difference to the prompt's own prediction.
double usual_guidance(const Import& out, const Setting& from, double scale);

/// Whether text encoders are to be trained, and can be. A wish that Gesso cannot meet is reported.
bool trains_clip(const Import& out, const Setting& wish);

/// A prompt's size, with sides that the model takes.
std::string sample_size(const Import& out, double width, double height);

/// Gesso's sampler for the source's, or "auto" if there is none.
std::string sampler_for(const Import& out, const Setting& name);
/// Sets sample.sampler to that, if the source names one.
void copy_sampler(Import& out, const Setting& name);

}  // namespace gesso::import
