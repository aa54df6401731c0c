#pragma once

#include <functional>

#include "coordinator/server/coordinator.h"

namespace tlcoord {

// Serves one `tlcoord logs`. It returns when all is sent, unless `require_wanted` throws first.
void feed_logs(Coordinator& coordinator, const User& user, const v1::LogsRequest& request,
               const std::function<void(const v1::LogChunk&)>& send,
               const std::function<void()>& require_wanted);

}  // namespace tlcoord
