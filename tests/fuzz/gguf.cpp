#include "files/gguf_header.h"
#include "fuzz.h"

void fuzz(std::string_view input) {
  for (const auto& [name, entry] : gesso::parse_gguf(input, "input").entries) {
    require(entry.bytes.empty() || (entry.bytes.data() >= input.data() &&
                                    entry.bytes.data() + entry.bytes.size() <= input.data() + input.size()));
    int64_t values = 1;
    for (const int64_t side : entry.shape) {
      require(side >= 0);
      values *= side;
    }
    require(values * entry.type.block_bytes == std::ssize(entry.bytes) * entry.type.block_values);
  }
}
