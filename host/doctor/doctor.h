#pragma once

#include <string>
#include <vector>

#include "files/paths.h"

namespace gesso {
class Catalog;
}

/// What this machine has, and whether it works. No finding holds a secret.
namespace gesso::doctor {

struct Finding {
  enum Level : uint8_t { fine, warning, failure };

  std::string text;  ///< unless all is fine, it ends with the fix
  Level level = fine;
};

struct Section {
  std::string title;
  std::vector<Finding> findings;
};

Section libraries();
/// It starts no work on them, so it is safe after one has failed.
Section gpus();
Section plugins(Catalog& catalog);
/// Memory, the disks of these folders, and WSL2's traps.
Section machine(const std::vector<fs::path>& folders);
/// Runs each strategy's kernels against the plain versions.
Section kernels(Catalog& catalog, const std::string& device_name);

std::string text(const std::vector<Section>& sections);

}  // namespace gesso::doctor
