// Stands in for libcuda.so.1. MOCK_DRIVER holds the status of cuInit, and the driver's version.

#include <gesso/api.h>

#include <cstdlib>

// NOLINTBEGIN(readability-identifier-naming)
extern "C" GESSO_API int cuInit(unsigned /*flags*/) {
  return static_cast<int>(std::strtol(std::getenv("MOCK_DRIVER"), nullptr, 10));
}

extern "C" GESSO_API int cuDriverGetVersion(int* version) {
  char* rest = nullptr;
  std::strtol(std::getenv("MOCK_DRIVER"), &rest, 10);
  *version = static_cast<int>(std::strtol(rest, nullptr, 10));
  return 0;
}
// NOLINTEND(readability-identifier-naming)
