// A checkpoint's state.json, and the run folder's ledger. Its tensors are in safetensors files.

#include "checkpoint/ledger.h"
#include "checkpoint/state_file.h"
#include "files/digest.h"
#include "fuzz.h"

using namespace gesso;

void fuzz(std::string_view input) {
  for (const LedgerItem& item : parse_ledger(input))
    require(("/run" / item.name).lexically_normal().string().starts_with("/run/"));

  // Mending the checksum lets changes reach the checks behind it.
  Json file = parse_json_or_null(input);
  const bool mendable = file.contains("state") && file.contains("checksums") && file["checksums"].is_object();
  if (mendable) file["checksums"]["state"] = digest(to_text(file["state"]));
  const StateFile parsed = parse_state(mendable ? to_text(file) : std::string(input), "input");
  require(parsed.state.step > 0 && parsed.state.global_batch > 0 && parsed.ranks > 0);
}
