#pragma once

#include "util/json.h"

/// OneTrainer's older files, by the steps with which it loads them. No key is removed or renamed, since a report names
/// each as the file does. The result has three tables:
///   "values"   each of the file's keys, dotted, with its value in today's terms
///   "names"    for each of today's names, the key that gives its value; a key that none leads to is overruled
///   "implied"  values that follow from the steps and have no key, by today's names
namespace gesso::import::onetrainer {

/// A file without a version is either from before there were any, or a preset of any age. So it takes each step that
/// its keys call for. `built_in` is for the presets that OneTrainer ships, whose values it never converts.
Json migrate_config(const Json& config, bool built_in);

Json migrate_concept(const Json& entry);

}  // namespace gesso::import::onetrainer
