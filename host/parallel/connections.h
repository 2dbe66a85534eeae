#pragma once

#include "parallel/group.h"
#include "parallel/heartbeat.h"

namespace gesso {

struct Group::Connections {
  BackendPointer host, device;  ///< the same where the device is a CPU
  Heartbeat* heartbeat = nullptr;
};

}  // namespace gesso
