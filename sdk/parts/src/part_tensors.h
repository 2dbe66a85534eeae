#pragma once

#include <gesso/parts/single_file.h>

namespace gesso::parts {

/// Those in the file that the part's option names, or in the all-in-one file. Nothing if it is in the model's folder.
std::optional<StoredTensors> part_tensors(const PartSource& source, const ModelFiles& files, const Options& options);

/// `locate_part`, for a caller that has read those already.
ConfigFile locate_tensors(std::optional<StoredTensors> tensors, const PartSource& source, ModelFiles& files,
                          const Options& options, const std::function<std::string(const StoredTensors&)>& infer);

}  // namespace gesso::parts
