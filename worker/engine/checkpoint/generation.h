#pragma once

#include <optional>
#include <string>

#include "common/base/files.h"
#include "proto/rank.pb.h"
#include "worker/engine/comm/groups.h"

namespace tlcoord {

// An attempt's claim on a job's output folder. During a partition an old attempt can overlap a new one,
// so each takes the next number, makes only names that carry it, and stops once a later one exists.
class Generation {
 public:
  // Collective. Refuses a folder that another live job is using, or that is not one folder for all ranks.
  Generation(const fs::path& output, const v1::AttemptId& attempt, const std::string& node, Groups& groups);

  int64_t number() const { return number_; }
  fs::path claim_path(int64_t number) const { return folder_ / std::to_string(number); }

  // Throws if a later attempt has claimed the folder.
  void require_current() const;

 private:
  void claim(const v1::AttemptId& attempt, uint64_t nonce);
  [[noreturn]] void throw_superseded() const;
  void require_shared(uint64_t nonce, const std::string& node, Groups& groups) const;

  fs::path folder_;
  std::string owner_;
  int64_t number_ = 0;
  std::optional<File> lock_;  // on rank 0; it ends with the process, which tells others that the job is gone
};

}  // namespace tlcoord
