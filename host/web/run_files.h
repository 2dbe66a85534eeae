#pragma once

#include "report/run_reader.h"
#include "web/roots.h"

/// The files of a run that the page shows or fetches. Each "file" is relative to the run's folder.
namespace gesso::web {

/// A `Refusal` unless it is among the run's exports, samples, grids or resized exports.
fs::path result_file(const Roots& roots, const fs::path& run, const std::string& name);
/// The same, and it must be a .safetensors file.
fs::path adapter_file(const Roots& roots, const fs::path& run, const std::string& name);

/// With their "step", the number of their "prompt", and the "metadata" that each PNG holds.
Json list_samples(const Roots& roots, const fs::path& run);
/// With their "metadata". The newest comes first.
Json list_grids(const Roots& roots, const fs::path& run);
/// With their "bytes", and where they are known their "step" and "validation_loss".
Json list_exports(const fs::path& run, const Series& validation);
Json list_resized(const fs::path& run);
/// Their steps, rising.
Json list_checkpoints(const fs::path& run);

}  // namespace gesso::web
