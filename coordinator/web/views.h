#pragma once

#include "coordinator/web/monitor.h"

// The JSON that the dashboard's scripts fetch. It is not a public interface, and may change with any release.
// An unknown job is an InputError.
namespace tlcoord {

OrderedJson view_cluster(Coordinator& coordinator);
OrderedJson view_job(Coordinator& coordinator, Monitor& monitor, const std::string& job);
// What the page that compares runs needs of one.
OrderedJson view_run(Coordinator& coordinator, Monitor& monitor, const std::string& job);
OrderedJson view_log(Coordinator& coordinator, const std::string& job, int attempt, int rank);

}  // namespace tlcoord
