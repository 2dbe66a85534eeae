#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace gesso {

using Metadata = std::map<std::string, std::string>;

struct SafetensorsHeader {
  struct Entry {
    std::string type;  ///< as the format names it
    std::vector<int64_t> shape;
    std::string_view bytes;
  };

  std::map<std::string, Entry> entries;
  Metadata metadata;
};

/// Checks each tensor's bytes against its shape and the file's size. An `Error` starts with `name`.
SafetensorsHeader parse_safetensors(std::string_view file_bytes, const std::string& name);

}  // namespace gesso
