#pragma once

#include <set>
#include <string>
#include <vector>

#include "coordinator/core/planning.h"
#include "proto/control.proto.h"

namespace tlcoord {

enum class PortState { kOpen, kRefusing, kSilent };

// Asks for the state of a worker's snapshot port. Cluster::probed takes the answer.
struct PortProbe {
  std::string node;
  std::string incarnation;
  std::string address;  // HOST:PORT
};

// What the server must do after an event. It must store the records before it sends any assignment, so that
// no worker acts on a decision that a crash could undo.
struct Effects {
  std::set<std::string> store_jobs;   // ids
  std::set<int64_t> forget_jobs;      // sequences
  std::set<std::string> store_nodes;  // names
  std::set<std::string> forget_nodes;
  std::set<std::string> send_to;  // nodes that are owed their assignment
  std::vector<PlanRequest> plans;
  std::vector<PortProbe> probes;
  std::vector<std::string> log;
  bool has_news_for_clients = false;  // such as stacks, or the result of a health check

  // For the metrics.
  std::vector<v1::Cause> failures;
  int restarts = 0;
  std::vector<double> recovery_seconds;
};

}  // namespace tlcoord
