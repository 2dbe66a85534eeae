#pragma once

#include "import/trainers.h"

/// The parts of the import from musubi-tuner.
namespace gesso::import {

void import_musubi_datasets(Import& out, const Keys& args, Json file);
void import_musubi_samples(Import& out, const Keys& args);
void import_musubi_timesteps(Import& out, const Keys& args);

/// From two keys, of which both count. Returns whether either is on.
bool copy_intervals(Import& out, const std::string& key, const Setting& steps, const Setting& epochs);

}  // namespace gesso::import
