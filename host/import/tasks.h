#pragma once

#include "import/trainers.h"

/// What the trainers' settings for other tasks than text to image have in common.
namespace gesso::import {

/// A key for what a script does that no setting says. It must be given a fate.
Setting the_script(Import& out);

/// Sets what the rules' model `sets`, and reports its `remark` and what `differs`.
void copy_fixed(Import& out, const Setting& from);

/// The entries of a list, or a single value. Empty ones are left out.
std::vector<std::string> texts_of(const Setting& list);

/// Adds one folder, or a list of them, to a dataset's inputs.
void add_inputs(Import& out, const std::string& data, const Setting& folders);
/// A path for a prompt's images or mask.
std::string sample_image(Import& out, const std::string& written);
/// Adds one image, or a list of them, to a prompt.
void add_sample_images(Import& out, Json& prompt, const Setting& images);

/// `written` is a file, a folder with `file` in it, or either on the hub.
void copy_helper(Import& out, const Setting& from, const std::string& written, const std::string& file = "");

/// Of the model's `controlnet` shape, or continued from `start`.
void train_side_network(Import& out, const std::string& kind, const Setting& choice, const Setting& start);

/// For a UNet whose adapter.name is set. `choice` decided whether its 3x3 convolutions are `adapted`.
void copy_convolutions(Import& out, bool adapted, const Setting& choice, const Setting& rank, const Setting& alpha);

/// The new table's key, with a final dot. Without `init` it starts from random vectors.
std::string add_embedding(Import& out, const std::string& token, const Setting& from, const Setting& init);
void set_embedding_rates(Import& out, double rate, const Setting& from);
/// Captions a dataset with stock phrases around the first embedding's token.
void caption_by_templates(Import& out, const std::string& data, bool is_style, const Setting& from);

}  // namespace gesso::import
