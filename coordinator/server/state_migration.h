#pragma once

#include "common/base/time.h"
#include "proto/state.proto.h"

// Upgrades the records of an older state.db. The store does this once, so no other code needs a default for a
// field that an older release did not write.
namespace tlcoord {

// Version 1 covers several releases, so any of the fields that this fills may be there already. A job whose
// model this release cannot run fails, with the reason. `now` stands in for times that were not recorded.
void migrate_job_from_version_1(v1::JobRecord& record, Time now);

// Version 2 kept no time of submission, and only the latest attempt's start.
void migrate_job_from_version_2(v1::JobRecord& record);
// A node that was set aside without a health check stays so until it passes one.
void migrate_node_from_version_2(v1::NodeRecord& record);

}  // namespace tlcoord
