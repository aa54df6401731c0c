#pragma once

#include "proto/check.proto.h"
#include "worker/channel/secure_stream.h"

namespace tlcoord {

// A health check tests a link by having the peer's snapshot port send data back.

// Stands in a job's place as the name of the key.
inline constexpr const char* kLinkCheckName = "link-check";

v1::LinkCheck check_link(const v1::SnapshotHolder& peer, const std::string& key);
// The peer's side.
void echo(const v1::SnapshotRequest& request, SecureStream& stream);

}  // namespace tlcoord
