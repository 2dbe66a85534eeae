#pragma once

#include <gesso/component.h>
#include <gesso/version.h>

#include <cstdint>
#include <memory>
#include <string>

namespace gesso {

/// Receives a plugin's components. It is valid only during the plugin's entry function.
class GESSO_API Registry {
 public:
  virtual ~Registry() = default;
  /// The host takes the component. `name` is what configs call it, and may not be "gesso".
  virtual void add(const std::string& name, std::unique_ptr<Component> component) = 0;
};

}  // namespace gesso

#if defined(_LIBCPP_VERSION)
#define GESSO_CXX_ABI "libc++"
#elif _GLIBCXX_USE_CXX11_ABI
#define GESSO_CXX_ABI "libstdc++ (C++11 ABI)"
#else
#define GESSO_CXX_ABI "libstdc++ (old ABI)"
#endif

#define GESSO_NOTE_TEXT(name, version, components)                                                  \
  "name=" name "\nversion=" version "\nsdk=" GESSO_SDK_VERSION "\nlibtorch=" GESSO_LIBTORCH_VERSION \
  "\ncuda=" GESSO_CUDA_MAJOR "\nabi=" GESSO_CXX_ABI "\ncomponents=" components

/// Opens a plugin's entry function, and records what the plugin holds and was built for in an ELF note, which the
/// host reads without running any of the plugin's code. `components` lists kind:name pairs; the kinds are family,
/// adapter, objective, optimizer, scheduler and compile. The function is called once, and the library is never
/// unloaded.
///
///     GESSO_PLUGIN("acme", "1.0.0", "optimizer:acme scheduler:sawtooth") {
///       registry.add("acme", std::make_unique<Acme>());
///       registry.add("sawtooth", std::make_unique<Sawtooth>());
///     }
#define GESSO_PLUGIN(name, version, components)                                                                 \
  __attribute__((section(".note.gesso"), aligned(4), used)) static constexpr struct {                           \
    uint32_t owner_bytes = sizeof("Gesso");                                                                     \
    uint32_t text_bytes = sizeof(GESSO_NOTE_TEXT(name, version, components));                                   \
    uint32_t type = 1;                                                                                          \
    char owner[8] = "Gesso";                                                                                    \
    char text[sizeof(GESSO_NOTE_TEXT(name, version, components))] = GESSO_NOTE_TEXT(name, version, components); \
  } gesso_plugin_note;                                                                                          \
  extern "C" GESSO_API void gesso_register(gesso::Registry& registry)
