#pragma once

#include "proto/session.proto.h"
#include "worker/channel/rank_channel.h"

namespace tlcoord {

// The sessions that work on an uploaded job's folder. Both throw an AccessError if they are cut off.

// Makes the folder from the upload, unless that was done before. Then adds what the job wrote on another
// node.
void unpack_folder(const fs::path& folder, RankChannel& worker);

// Sends the files under `path` that the job has made or changed. Without a path, it also tells which it has
// deleted.
void send_written_files(const fs::path& folder, const std::string& path, RankChannel& worker);

}  // namespace tlcoord
