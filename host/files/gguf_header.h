#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace gesso {

/// One of ggml's types. Values are stored in blocks.
struct GgufType {
  std::string_view name;
  int64_t block_values = 0, block_bytes = 0;
};

struct GgufHeader {
  struct Entry {
    GgufType type;
    std::vector<int64_t> shape;  ///< outermost first, and as it was before any reshaping for the blocks
    std::string_view bytes;
  };

  std::map<std::string, Entry> entries;
  std::map<std::string, std::string> texts;
  std::map<std::string, int64_t> integers;
  std::vector<std::string_view> tokens;  ///< a text model's vocabulary
  std::vector<int64_t> token_types;
};

inline bool is_gguf(std::string_view file_bytes) { return file_bytes.starts_with("GGUF"); }

/// Checks each tensor's bytes against its shape and the file's size. A type that Gesso cannot decode is refused by its
/// name. An `Error` starts with `name`.
GgufHeader parse_gguf(std::string_view file_bytes, const std::string& name);

}  // namespace gesso
