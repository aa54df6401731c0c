#pragma once

#include <map>
#include <optional>
#include <string>

#include "proto/state.proto.h"

namespace tlcoord {

enum class UserRole { kClient, kReadOnly, kWorker, kAdmin };

// Whoever makes a call, as their token describes them.
struct User {
  std::string name;  // the owner of their jobs
  UserRole role = UserRole::kClient;
  std::string unix_user;  // that their jobs run as; empty: the worker's choice
  std::optional<int> max_gpus;
  std::optional<int64_t> max_priority;
};

// GPUs, by owner. An owner who is not listed has no quota.
using Quotas = std::map<std::string, int>;

// What a call does with a job.
enum class Right {
  kSee,      // its state and progress
  kRead,     // its logs and its command line, which may hold secrets
  kControl,  // signal or cancel it, or reach its processes and files
};

inline bool has_right(const User& user, Right right, const v1::JobRecord& job) {
  switch (user.role) {
    case UserRole::kAdmin: return true;
    case UserRole::kClient: return right == Right::kSee || job.owner() == user.name;
    case UserRole::kReadOnly: return right != Right::kControl;
    case UserRole::kWorker: break;
  }
  return false;
}

}  // namespace tlcoord
