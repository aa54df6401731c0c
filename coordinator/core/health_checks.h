#pragma once

#include <string>
#include <vector>

#include "coordinator/core/cluster_view.h"
#include "coordinator/core/node_table.h"

namespace tlcoord {

// When nodes are checked, and what is set aside or returned as a result.
//
// - A node on which a failure began is checked, and takes no new job until then.
// - A fault sets its GPU aside, or the whole node if it is in no GPU. Slowness must be found twice in a row.
// - What is set aside is checked again and again, and returns after three passes in a row, or one that an
//   administrator asked for.
class HealthChecks {
 public:
  HealthChecks(std::string cluster, int64_t term, std::string link_key)
      : cluster_(std::move(cluster)), term_(term), link_key_(std::move(link_key)) {}

  const std::string& link_key() const { return link_key_; }

  static void want(KnownNode& node, CheckReason reason);
  // Looks once at the job's newest failure.
  static void review_failure(Job& job, NodeTable& nodes, Effects& effects);
  // For a worker that is gone or replaced. The check is made again when the node is back.
  static void abandon(KnownNode& node);
  // Does nothing for the report of another errand.
  static void observe(KnownNode& node, const v1::ErrandReport& report);

  // Begins the checks that are wanted. Call it after jobs have been started, so that no restart waits for a
  // GPU.
  void begin_checks(NodeTable& nodes, const ClusterView& view, Effects& effects);

  struct Outcome {
    bool has_changed = false;  // so jobs may start, or more checks begin
    // Nodes with a new fault, each with the job that it was checked for, if any.
    std::vector<std::pair<std::string, std::string>> faulty;
  };
  // Judges the results that have come in, and wants the retests that are due.
  static Outcome conclude(NodeTable& nodes, Time now, Effects& effects);

 private:
  std::string cluster_;
  int64_t term_;
  std::string link_key_;
  int checks_begun_ = 0;
};

// Why the node cannot be checked now, or "".
std::string why_no_check(const KnownNode& node);

// Whether new jobs wait for the node's check.
inline bool is_suspect(const KnownNode& node) {
  return !node.record.suspected_by().empty() && node.record.info().runs_checks();
}

}  // namespace tlcoord
