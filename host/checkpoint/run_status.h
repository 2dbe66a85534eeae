#pragma once

#include "files/descriptor.h"
#include "util/json.h"

/// How a run and those who watch it talk, through its folder.
namespace gesso {

/// status.json has a "state": queued, running, stopped, failed or finished. A failed one has a "message", and a
/// finished one its last "exports". Without that file, or with a damaged one, this is an empty object.
Json read_status(const fs::path& folder);
void write_status(const fs::path& folder, const Json& status);

/// A process that is killed leaves "running" behind, so it also marks an open file, for as long as any process has
/// that.
void mark_alive(const Descriptor& file);
bool is_marked_alive(const fs::path& file);

/// Anyone who can write to the folder asks for "sample", "save" or "stop" by making a file such as sample-now.
void leave_request(const fs::path& folder, const std::string& what);
bool take_request(const fs::path& folder, const std::string& what);

}  // namespace gesso
