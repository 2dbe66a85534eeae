#pragma once

#include <gesso/api.h>
#include <gesso/options.h>

#include <string>
#include <string_view>
#include <vector>

namespace gesso {

/// What families, optimizers, schedulers and compile strategies have in common.
/// The host owns a component until the program ends, and calls it from the main thread.
class GESSO_API Component {
 public:
  virtual ~Component() = default;

  /// One line for `gesso plugins`.
  virtual std::string summary() const = 0;

  /// The keys that this component adds to its config table.
  virtual std::vector<Option> options() const { return {}; }

  /// Interfaces that come after SDK 1.0, by a name such as "gesso.name/1". Null for one that is not implemented.
  virtual const void* extension(std::string_view /*name*/) const { return nullptr; }
};

}  // namespace gesso
