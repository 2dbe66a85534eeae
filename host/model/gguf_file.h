#pragma once

#include "files/mapped_file.h"
#include "model/file_tensor.h"

namespace gesso {

/// A GGUF file's tensors. Those that llama.cpp has renamed and reordered are as transformers has them. Its text keys
/// are added to `metadata`.
FileTensors open_gguf(const MappedFile& mapped, const std::string& name, std::map<std::string, std::string>& metadata);

}  // namespace gesso
