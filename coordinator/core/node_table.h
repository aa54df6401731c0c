#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/base/time.h"
#include "coordinator/core/effects.h"
#include "coordinator/core/placement.h"
#include "proto/attempt.proto.h"
#include "proto/snapshot.proto.h"

namespace tlcoord {

// Why a node gets a health check. Where there are several reasons, the last of these counts.
enum class CheckReason {
  kNone,
  kWitness,  // another node's result needs some to be compared with
  kRetest,   // it was slow, or it is set aside
  kFailure,
  kRequest,  // `tlcoord check`
};

struct NodeCheck {
  CheckReason wanted = CheckReason::kNone;
  CheckReason reason = CheckReason::kNone;  // of the check under way
  std::optional<v1::Errand> errand;
  std::optional<v1::CheckResult> result;  // until it has been judged
  bool has_seen_ranks = false;            // which make the CPU's timings meaningless
  int retests = 0;                        // since it was set aside
  int64_t retest_at_ms = 0;

  bool is_idle() const { return wanted == CheckReason::kNone && !errand; }
};

// What the coordinator knows of one node. Only `record` is stored; the worker's reports restore the rest.
struct KnownNode {
  v1::NodeRecord record;
  Time last_heard;
  bool connected = false;
  bool is_being_probed = false;
  bool was_port_open = false;                     // to a probe of this process of the worker
  std::deque<std::string> replaced_incarnations;  // of the last few worker processes before the current one
  int64_t report_sequence = 0;                    // 0 until the first report since the coordinator started
  std::vector<v1::SnapshotShard> snapshots;
  std::vector<v1::AttemptId> unknown_attempts;
  int stuck_errands = 0;  // prepare and save steps that are waiting for storage
  NodeCheck check;
};

// Every node that has ever joined.
struct NodeTable {
  std::map<std::string, KnownNode> by_name;
  // Rises whenever `idle_capacities` may have changed, so that a job that did not fit is planned again.
  int64_t capacity_version = 0;

  // What each node would offer if it ran nothing. Leaves out nodes that are lost, leaving or drained, and
  // what is set aside.
  std::vector<Capacity> idle_capacities() const;
  // Undraining also overrules the node's health checks so far.
  void set_drained(const std::string& name, bool is_drained, const std::string& reason, Effects& effects);
  // Throws an InputError if there is no such node.
  KnownNode& named(const std::string& name);
};

// Whether a health check has found a fault in that GPU, or without one in the node as a whole.
bool is_set_aside(const v1::NodeRecord& node, std::optional<int> gpu_id = std::nullopt);
inline bool is_out_of_service(const v1::NodeRecord& node) { return node.drained() || is_set_aside(node); }
// Why the node or some of its GPUs take no work, or "".
std::string why_out_of_service(const v1::NodeRecord& node);

// HOST:PORT of the worker's snapshot server.
std::string snapshot_address(const v1::NodeInfo& node);

}  // namespace tlcoord
