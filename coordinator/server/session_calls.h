#pragma once

#include "coordinator/server/services.h"

namespace tlcoord {

// The calls that carry a session. `require_wanted` throws once the caller has gone or lost its token.

// Relays between the client and the rank's worker, until the command has ended or either has gone.
void serve_exec(const Services& services, const User& user, SessionStream& client,
                const std::function<void()>& require_wanted);

// Sends the files of each node in turn.
void serve_download(const Services& services, const User& user, const v1::SessionOrders& request,
                    const std::function<void(const v1::SessionData&)>& send);

// Sends a worker the job's upload, and then the files that the attempt before wrote on another node.
void serve_unpack(const Services& services, const v1::SessionOrders& request, SessionStream& worker);

}  // namespace tlcoord
