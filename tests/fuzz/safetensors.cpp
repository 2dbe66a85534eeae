#include "files/safetensors_header.h"
#include "fuzz.h"

void fuzz(std::string_view input) {
  for (const auto& [name, entry] : gesso::parse_safetensors(input, "input").entries) {
    require(entry.bytes.data() >= input.data() &&
            entry.bytes.data() + entry.bytes.size() <= input.data() + input.size());
    uint64_t values = 1;
    for (const int64_t side : entry.shape) {
      require(side >= 0);
      values *= side;
    }
    require(values <= entry.bytes.size());
  }
}
