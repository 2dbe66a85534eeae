#include "files/shared_library.h"

#include <boost/dll/shared_library.hpp>
#include <gesso/error.h>

#include <list>

namespace gesso {

void* load_symbol(const fs::path& library, const char* symbol) {
  namespace mode = boost::dll::load_mode;
  static auto* const never_unloaded = new std::list<boost::dll::shared_library>();
  const mode::type search = library.has_parent_path() ? mode::default_mode : mode::search_system_folders;
  try {
    const auto& loaded = never_unloaded->emplace_back(library.string(), mode::rtld_now | mode::rtld_local | search);
    return reinterpret_cast<void*>(&loaded.get<void()>(symbol));
  } catch (const boost::system::system_error& error) {
    fail("the system's loader refused it (", error.what(), ")");
  }
}

}  // namespace gesso
