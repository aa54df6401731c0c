#pragma once

#include "proto/control.proto.h"
#include "proto/state.proto.h"

namespace tlcoord {

// Reading an attempt's record.

inline constexpr int kUnknownRank = -1;

const v1::Allocation& allocation_of(const v1::AttemptRecord& attempt, int rank);

v1::RankState state_of(const v1::AttemptRecord& attempt, int rank);

// Whether the rank's end dooms the attempt by itself, and is not a consequence or an orderly stop.
bool is_fault(const v1::AttemptRecord& attempt, int rank);

// Whether the rank exited because a peer was gone or the storage refused a write. The coordinator then waits
// briefly for the other ranks' exits, which may show the cause.
bool is_consequence(const v1::AttemptRecord& attempt, int rank);

// Whether a rank has lost its connection to a peer, and no rank's own exit explains that.
bool has_lost_a_peer(const v1::AttemptRecord& attempt);
// Whether any rank has reported progress.
bool has_stepped(const v1::AttemptRecord& attempt);

// Whether the first rank to fail was a program's, and had waited in vain for a peer.
bool began_with_timeout(const v1::AttemptRecord& attempt);
// The report for such an attempt. The rank that timed out is not to blame: `stall` says who is, if that is
// known.
v1::Failure report_timeout(const v1::AttemptRecord& attempt, const v1::Stall& stall);

struct RootCause {
  v1::Failure failure;
  bool worth_retrying = true;
  int exit_code = 0;
  bool lost_port = false;
  std::string storage_problem;  // if set, that ended the attempt, and it is no failure
};

// Whether it is certain that no rank's program began.
bool never_started(const v1::AttemptRecord& attempt);

// The one report for an attempt that has ended without success.
RootCause find_root_cause(const v1::AttemptRecord& attempt);

}  // namespace tlcoord
