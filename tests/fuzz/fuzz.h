#pragma once

#include <gesso/error.h>

#include <cstdint>
#include <cstdlib>
#include <string_view>

/// Each target defines it. An `Error` is the right answer to bad input, and any other exception is a fault.
void fuzz(std::string_view input);

inline void require(bool holds) {
  if (!holds) std::abort();
}

// NOLINTNEXTLINE(readability-identifier-naming,misc-definitions-in-headers): libFuzzer's name, once in each program
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    fuzz({reinterpret_cast<const char*>(data), size});
  } catch (const gesso::Error& error) {
    require(error.what()[0] != '\0');
  }
  return 0;
}
