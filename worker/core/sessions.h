#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "common/base/time.h"
#include "proto/control.proto.h"
#include "worker/core/rank_key.h"

namespace tlcoord {

// A worker's sessions: those that the coordinator has assigned, and those that unpack uploaded jobs' folders.
class Sessions {
 public:
  void assign(const google::protobuf::RepeatedPtrField<v1::SessionOrders>& assigned);
  // `error` is empty for one that did its work, and unset for one that was cut off.
  void ended(int64_t id, const std::optional<std::string>& error, Time now);

  // Has an uploaded job's folder made ready for the attempt. Returns nothing until that is over, and then ""
  // or why it failed. An unpacking that is cut off, as by a restart of the coordinator, is begun again.
  std::optional<std::string> unpack_for(const v1::AttemptAssignment& attempt, const std::string& node,
                                        Time now);
  // Call it once the attempt starts, or no longer will.
  void stop_unpacking(const AttemptKey& attempt);
  // Ends the sessions of `tlcoord exec` in that rank.
  void rank_exited(const RankKey& rank);

  void decide(std::vector<v1::SessionOrders>& start, std::vector<int64_t>& end);

 private:
  struct Unpacking {
    int64_t id = 0;  // 0: none is running
    Time not_before;
    std::optional<std::string> outcome;
    std::string folder;
  };

  std::map<int64_t, v1::SessionOrders> assigned_;
  std::map<AttemptKey, Unpacking> unpackings_;
  std::set<std::string> unpacked_;  // folders
  int64_t unpackings_begun_ = 0;
  std::vector<v1::SessionOrders> to_start_;
  std::vector<int64_t> to_end_;
};

}  // namespace tlcoord
