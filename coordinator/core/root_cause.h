#pragma once

#include "proto/state.pb.h"

namespace tlcoord {

// Reading an attempt's record.

inline constexpr int kUnknownRank = -1;

const v1::Share& share_of(const v1::AttemptRecord& attempt, int rank);

v1::RankState state_of(const v1::AttemptRecord& attempt, int rank);

// Whether the rank's end dooms the attempt by itself, and is not a consequence or an orderly stop.
bool is_fault(const v1::AttemptRecord& attempt, int rank);

// Whether it ended for lack of a peer.
bool is_consequence(const v1::AttemptRecord& attempt, int rank);

struct RootCause {
  v1::Failure failure;
  bool worth_retrying = true;
  int exit_code = 0;
  bool lost_port = false;
};

// The one report for an attempt that has ended without success.
RootCause find_root_cause(const v1::AttemptRecord& attempt);

}  // namespace tlcoord
