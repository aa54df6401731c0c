#include "worker/core/sessions.h"

#include "proto/job.proto.h"
#include "proto/job/command.proto.h"

namespace tlcoord {
namespace {

constexpr Milliseconds kRetryPeriod{500};

}  // namespace

void Sessions::assign(const google::protobuf::RepeatedPtrField<v1::SessionOrders>& assigned) {
  std::map<int64_t, v1::SessionOrders> before = std::exchange(assigned_, {});
  for (const v1::SessionOrders& orders : assigned) {
    assigned_[orders.id()] = orders;
    if (before.erase(orders.id()) == 0) to_start_.push_back(orders);
  }
  for (const auto& [id, orders] : before) to_end_.push_back(id);
}

void Sessions::ended(int64_t id, const std::optional<std::string>& error, Time now) {
  for (auto& [attempt, unpacking] : unpackings_) {
    if (unpacking.id != id) continue;
    if (error == "") unpacked_.insert(unpacking.folder);
    unpacking = {.not_before = now + kRetryPeriod, .outcome = error};
  }
}

std::optional<std::string> Sessions::unpack_for(const v1::AttemptAssignment& attempt, const std::string& node,
                                                Time now) {
  const std::string& folder = attempt.job().command().workdir();
  if (!attempt.job().has_upload() || unpacked_.contains(folder)) return "";
  Unpacking& unpacking = unpackings_[AttemptKey::of(attempt.id())];
  if (unpacking.id != 0 || unpacking.outcome || now < unpacking.not_before) return unpacking.outcome;
  ++unpackings_begun_;
  unpacking = {.id = -unpackings_begun_, .folder = folder};
  v1::SessionOrders& orders = to_start_.emplace_back();
  orders.set_id(unpacking.id);
  *orders.mutable_attempt() = attempt.id();
  orders.set_unix_user(attempt.job().unix_user());
  orders.set_folder(folder);
  orders.mutable_unpack()->set_node(node);
  return std::nullopt;
}

void Sessions::stop_unpacking(const AttemptKey& attempt) {
  const auto entry = unpackings_.extract(attempt);
  if (entry && entry.mapped().id != 0) to_end_.push_back(entry.mapped().id);
}

void Sessions::rank_exited(const RankKey& rank) {
  for (const auto& [id, orders] : assigned_) {
    if (orders.has_exec() && RankKey{AttemptKey::of(orders.attempt()), orders.exec().rank()} == rank)
      to_end_.push_back(id);
  }
}

void Sessions::decide(std::vector<v1::SessionOrders>& start, std::vector<int64_t>& end) {
  start = std::exchange(to_start_, {});
  end = std::exchange(to_end_, {});
}

}  // namespace tlcoord
