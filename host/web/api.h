#pragma once

#include "web/form.h"
#include "web/runs.h"
#include "web/server.h"

namespace gesso::web {

/// The page's files, and the routes under /api/ that docs/web.md lists.
Reply answer(const Request& request, const Roots& roots, const Form& form, Runs& runs);

}  // namespace gesso::web
