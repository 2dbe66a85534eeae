#pragma once

#include "files/paths.h"

namespace gesso {

/// Loads a library, resolving all its symbols and sharing none, and returns the address of one. The library stays
/// until the program ends: its code may be behind any handle or exception. A bare file name is searched for by the
/// system.
void* load_symbol(const fs::path& library, const char* symbol);

template <class Function>
Function* load_function(const fs::path& library, const char* symbol) {
  return reinterpret_cast<Function*>(load_symbol(library, symbol));
}

}  // namespace gesso
