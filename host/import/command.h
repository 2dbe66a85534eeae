#pragma once

#include "import/trainers.h"

/// What the scripts that argparse reads and accelerate starts have in common.
namespace gesso::import {

/// The first of the rules' `models` that has the script among its signs. Null if there is none.
Json model_of_script(const Json& rules, const std::string& script);

/// As argparse, takes the start of one of `names` for all of it. The start of several is an `Error`.
Json with_full_names(const Json& flags, const std::string& names);

/// A config file's keys, which the scripts take from any section. A key with two different values is an `Error`, since
/// the later one wins and a table that has been read keeps no order.
Json without_sections(Import& out, const Json& config);

/// The precision and the number of processes.
void import_launch(Import& out, const Keys& args, const Json& launcher);

}  // namespace gesso::import
