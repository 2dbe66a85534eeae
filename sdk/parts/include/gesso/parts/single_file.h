#pragma once

#include <gesso/model_files.h>
#include <gesso/options.h>

/// For reading a model from the single files of the original layouts, which have no configs. Call these during
/// `Family::recognises` or `Family::open`.
namespace gesso::parts {

/// Where a part of a model may be.
struct PartSource {
  std::string folder;                 ///< in a diffusers folder
  std::string option;                 ///< the key under [model] that names a file in its place
  std::vector<std::string> prefixes;  ///< in an all-in-one file
};

/// Declares that key. `what` is the part's name for people.
Option part_option(const std::string& option, const std::string& what);

/// Declares `model.distilled`, for single files whose shapes are the base model's too. Since SDK 1.1.
Option distilled_option(const std::string& what);
/// Its value. It is an `Error` with a folder, which says so itself. Since SDK 1.1.
bool is_distilled_file(const ModelFiles& files, const Options& options);

bool has_part(const PartSource& source, const ModelFiles& files, const Options& options);

/// Tells `files` where the part's weights are, and returns its config: the one beside the weights, or the model
/// folder's, or else the JSON that `infer` makes from the shapes.
ConfigFile locate_part(const PartSource& source, ModelFiles& files, const Options& options,
                       const std::function<std::string(const StoredTensors&)>& infer);

/// The denoiser's tensors in a single file, under any of the prefixes that tools give them, or none.
StoredTensors denoiser_tensors(const StoredTensors& file);

/// Whether the model is a single file whose denoiser has this tensor. Since SDK 1.1.
inline bool denoiser_has(const ModelFiles& files, const std::string& name) {
  return files.single_file() != nullptr && denoiser_tensors(*files.single_file()).has(name);
}

/// A JSON object. Text that starts with a bracket is JSON already.
std::string json_object(const std::vector<std::pair<std::string, Value>>& fields);
std::string json_list(const std::vector<int64_t>& numbers);
std::string json_list(const std::vector<std::string>& texts);

/// The `_class_name` in a folder's model_index.json, or empty text.
std::string pipeline_class(const ModelFiles& files);

}  // namespace gesso::parts
