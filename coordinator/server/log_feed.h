#pragma once

#include <functional>

#include "coordinator/server/coordinator.h"

namespace tlcoord {

// Serves one `tlcoord logs`. It returns when all is sent, or once `is_wanted` says no.
void feed_logs(Coordinator& coordinator, const v1::LogsRequest& request,
               const std::function<void(const v1::LogChunk&)>& send, const std::function<bool()>& is_wanted);

}  // namespace tlcoord
