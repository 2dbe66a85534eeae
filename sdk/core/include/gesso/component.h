#pragma once

#include <gesso/api.h>
#include <gesso/options.h>

#include <string>
#include <string_view>
#include <vector>

namespace gesso {

/// The base of every interface that plugins implement, and the way in which those grow.
class GESSO_API Extensible {
 public:
  virtual ~Extensible() = default;

  /// An interface that comes after SDK 1.0, by a name such as "gesso.name/1", or null if it is not implemented.
  /// The result must live as long as this object.
  virtual const void* extension(std::string_view /*name*/) const { return nullptr; }
};

/// What all the kinds of component in a plugin have in common. The host owns a component until the
/// program ends, and may use it for several runs, so it should hold no state.
class GESSO_API Component : public Extensible {
 public:
  /// One line for `gesso plugins`.
  virtual std::string summary() const = 0;

  /// The keys that this component adds to its config table. None may be the host's key there, or start with "gesso".
  virtual std::vector<Option> options() const { return {}; }
};

}  // namespace gesso
