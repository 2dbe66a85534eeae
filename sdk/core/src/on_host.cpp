#include <gesso/runtime/on_host.h>

namespace gesso {
namespace {

thread_local int depth = 0;

}  // namespace

OnHost::OnHost() { ++depth; }
OnHost::~OnHost() { --depth; }
bool OnHost::active() { return depth > 0; }

}  // namespace gesso
