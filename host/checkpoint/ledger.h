#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "files/paths.h"

/// The lines of a run folder's ledger.jsonl.
namespace gesso {

struct LedgerItem {
  int64_t step = 0;
  fs::path name;
  /// Those inside, for a folder. Not known while it is being written.
  std::optional<std::vector<std::string>> files;
};

std::string ledger_line(const LedgerItem& item);

/// A later line for a name replaces the earlier. A ledger may come with a folder from someone else, so a line that
/// reaches outside checkpoints, exports and samples is left out, as is one that a crash cut short.
std::vector<LedgerItem> parse_ledger(std::string_view text);

}  // namespace gesso
