// Who may open a session with a job's processes or files, and on which node.

#include "common/base/files.h"
#include "common/base/text.h"
#include "common/spec/names.h"
#include "coordinator/core/cluster.h"
#include "coordinator/core/root_cause.h"
#include "proto/job.proto.h"

namespace tlcoord {
namespace {

constexpr int kMostSessionsOfAUser = 64;
constexpr int kTermShift = 32;  // so that no later coordinator uses an id again

}  // namespace

int64_t Cluster::open_exec(const v1::SessionOrders& request, const User& user, Effects& effects) {
  const Job& job = job_for(user, Right::kControl, request.attempt().job());
  const v1::AttemptRecord& attempt = job.record().attempt();
  const int rank = request.exec().rank();
  if (request.exec().words().empty()) throw InputError("give the command after --");
  if (!job.holds_slots())
    throw InputError("{} is {}; only a running job has ranks to enter", job.id(),
                     name_of(job.record().state()));
  if (rank < 0 || rank >= attempt.ranks_size())
    throw InputError("{} has ranks 0 to {}, and no rank {}", job.id(), attempt.ranks_size() - 1, rank);
  v1::SessionOrders orders;
  *orders.mutable_exec() = request.exec();
  return open_session(job, allocation_of(attempt, rank).node(), orders, user, effects);
}

int64_t Cluster::open_download(const std::string& job, const v1::JobFolder& folder,
                               const v1::DownloadOrders& download, const User& user, Effects& effects) {
  v1::SessionOrders orders;
  *orders.mutable_download() = download;
  if (has_node(folder.node()))
    orders.set_folder(fs::path(node(folder.node()).info().work_dir()) / folder.name());
  return open_session(job_for(user, Right::kControl, job), folder.node(), orders, user, effects);
}

std::optional<v1::JobFolder> Cluster::choose_folder_to_fetch(const v1::SessionOrders& unpacking,
                                                             Effects& effects) {
  const v1::AttemptId& attempt = unpacking.attempt();
  const std::string& receiver = unpacking.unpack().node();
  Job* job = attempt.cluster() == id_ ? active_job(attempt.job()) : nullptr;
  if (job == nullptr || job->record().attempt().number() != attempt.number() || !job->has_ranks_on(receiver))
    throw Error("the attempt is over");
  const v1::JobFolder* folder = job->folder_to_fetch(receiver);
  if (folder == nullptr) return std::nullopt;
  // A worker that has left in order to restart is about to return.
  if (has_node(folder->node()) &&
      (!node(folder->node()).lost() || node(folder->node()).info().awaits_restart()))
    return *folder;
  job->strand_folder(job->node_rank_of(receiver), effects);
  return std::nullopt;
}

int64_t Cluster::open_session(const Job& job, const std::string& node, v1::SessionOrders orders,
                              const User& user, Effects& effects) {
  if (!has_node(node) || !is_connected(node)) throw Error("the worker on {} is not connected", node);
  const auto is_users = [&](const auto& entry) { return entry.second.user == user.name; };
  if (std::ranges::count_if(sessions_, is_users) >= kMostSessionsOfAUser)
    throw InputError("this token has {} sessions of exec and download open, which is the limit; end some",
                     kMostSessionsOfAUser);
  const v1::NodeInfo& info = this->node(node).info();
  const int64_t id = (term_ << kTermShift) + ++sessions_opened_;
  orders.set_id(id);
  orders.mutable_attempt()->set_cluster(id_);
  orders.mutable_attempt()->set_job(job.id());
  orders.mutable_attempt()->set_number(job.record().attempt().number());
  orders.set_unix_user(job.spec().unix_user());

  sessions_[id] = {node, info.incarnation(), user.name, std::move(orders)};
  effects.send_to.insert(node);
  return id;
}

void Cluster::close_session(int64_t id, Effects& effects) {
  if (const auto session = sessions_.extract(id)) effects.send_to.insert(session.mapped().node);
}

}  // namespace tlcoord
