#pragma once

#include <deque>

#include "adapter_tools/outline.h"
#include "plugins/catalog.h"

namespace gesso {

/// Tells which family an adapter is for, from its keys and shapes, and where those leave a choice from its metadata.
class Recognition {
 public:
  struct Candidate {
    const Outline* outline = nullptr;
    Outline::Fit fit;

    /// Whether its denoiser's layers are all the published model's.
    bool is_exact() const { return fit.exact > 0 && fit.exact == fit.in_denoiser; }
  };
  using Candidates = std::vector<Candidate>;

  /// Of each family it has the miniature, and the models in share/outlines.toml.
  explicit Recognition(Catalog& catalog);

  /// Those that nothing in the file tells apart, the smallest first. Empty if it is for no family that is known.
  Candidates candidates(const Survey& survey) const;

 private:
  bool is_named(const std::string& family, const Metadata& metadata) const;

  std::deque<Outline> outlines_;
  std::map<std::string, Metadata> metadata_;  ///< that of each family's exports
};

/// Each once.
std::vector<std::string> families_in(const Recognition::Candidates& candidates);
/// The published models among them; or if there is none, the families.
std::string describe(const Recognition::Candidates& candidates);

}  // namespace gesso
