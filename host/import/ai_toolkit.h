#pragma once

#include "import/trainers.h"

/// The keys of ai-toolkit's one process are dotted: "train.lr". Its lists of datasets and samples are passed apart.
namespace gesso::import {

inline constexpr const char* one_trigger = "Gesso has one trigger, and takes the embedding's";

/// An `Error` if the rules refuse one of `facts`, which are dotted keys. With a scope they are a dataset's.
void refuse_for_ai_toolkit(const Import& out, const Json& facts, const std::string& scope = "");

/// Reports the innermost table's keys that the rules would misjudge: those that matter when they are off, and values
/// from the environment.
void settle_ai_toolkit(const Import& out, const Keys& keys);

/// The word that goes into all captions: the embedding's, or else trigger_word.
Setting common_trigger(const Import& out, const Keys& args);

/// With `trigger`, or else nothing, in the place of [trigger] and [name].
std::string with_trigger_word(const Setting& text, const Setting& trigger);

/// From ai-toolkit's steps, which under gradient_accumulation_steps are micro-batches. With 0 it is the run's length.
int64_t ai_toolkit_updates(const Keys& args, const Setting& steps);

void import_ai_toolkit_network(Import& out, const Keys& args, const Json& facts);
void import_ai_toolkit_training(Import& out, const Keys& args, const Json& optimizer_params);
void import_ai_toolkit_datasets(Import& out, const Keys& args, const Json& datasets);
void import_ai_toolkit_samples(Import& out, const Keys& args, const Json& samples);

}  // namespace gesso::import
