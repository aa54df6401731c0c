// Which submissions the cluster takes.

#include "common/base/text.h"
#include "common/spec/job_check.h"
#include "common/spec/names.h"
#include "coordinator/core/cluster.h"
#include "coordinator/core/launchers.h"
#include "proto/job.proto.h"
#include "proto/job/model.proto.h"
#include "proto/job/monitoring.proto.h"
#include "proto/job/upload.proto.h"

namespace tlcoord {
namespace {

constexpr size_t kMaxActiveJobs = 50'000;
constexpr int kMaxActiveJobsOfAnOwner = 20'000;
constexpr int kFolderKeyDigits = 16;

// Without the fields that only the coordinator may set.
v1::Job as_submitted_by(const User& user, v1::Job job) {
  job.clear_has_state();
  job.set_unix_user(user.unix_user);
  return job;
}

void refuse_if_over_priority(const v1::Job& job, const User& user) {
  if (!user.max_priority || job.priority() <= *user.max_priority) return;
  throw JobError("priority", "priority is {}, and the token '{}' allows at most {}; lower it", job.priority(),
                 user.name, *user.max_priority);
}

void refuse_if_over_quota(const Job& job, const User& user) {
  const int needed = devices_needed(job.record()).gpus;
  if (!user.max_gpus || needed <= *user.max_gpus || is_restartable(job.spec())) return;
  throw JobError("resources.world_size",
                 "the job needs {}, and the token '{}' has a quota of {}. Only a job that may be preempted "
                 "can exceed that; ask for fewer, or set fault_tolerance.max_restarts",
                 count_of(needed, "GPU"), user.name, *user.max_gpus);
}

}  // namespace

std::optional<PlanRequest> Cluster::plan_request_for(const v1::SubmitRequest& request,
                                                     const User& user) const {
  check_job(request.job());
  refuse_if_over_priority(request.job(), user);
  if (task_of(request.job()).has_model && request.job().model().config_json().empty()) return std::nullopt;
  return PlanRequest{
      .spec = as_submitted_by(user, request.job()),
      .idle = request.wait_for_workers() ? std::nullopt : std::optional(nodes_.idle_capacities())};
}

v1::SubmitReply Cluster::submit(const v1::SubmitRequest& request, const std::optional<PlanResult>& planned,
                                const User& user, Time now, Effects& effects) {
  v1::SubmitReply reply;
  if (const auto earlier = sequence_by_request_.find(request.request_id());
      earlier != sequence_by_request_.end() && jobs_.at(earlier->second).record().owner() == user.name) {
    reply.set_job(job_id(earlier->second));
    return reply;
  }
  if (Job* shared = launched_by_others(request, user.name, now)) {
    shared->add_launcher(request, effects);
    reply.set_job(shared->id());
    reply.set_joined(true);
    return reply;
  }

  v1::JobRecord record;
  record.set_owner(user.name);
  if (!request.launch().key().empty()) {
    record.set_launch_key(user.name + " " + request.launch().key());
    record.add_launchers(request.launch().launcher());
    record.set_launch_environment_checksum(request.launch().environment_checksum());
  }
  record.set_sequence(last_sequence_ + 1);
  record.set_request_id(request.request_id());
  record.set_wait_for_workers(request.wait_for_workers());
  record.set_submitted_ms(unix_ms(now));
  record.set_reason("waiting to be scheduled");
  *record.mutable_job() = as_submitted_by(user, request.job());
  resolve_awaited_jobs(user, record);
  refuse_if_full_or_clashing(record);
  if (planned && planned->error) throw JobError(*planned->error);
  // The key keeps other Unix users from making the folder first.
  if (request.job().has_upload())
    record.mutable_job()->mutable_upload()->set_folder(
        fmt::format("{}.{}.{}", id_, job_id(record.sequence()), make_key_().substr(0, kFolderKeyDigits)));
  if (!has_monitor_ && request.job().monitoring().interval_ms() != kDefaultSamplingInterval.count())
    record.add_notices("monitoring.interval has no effect, since only --http samples jobs");

  Job job(std::move(record), now);
  if (planned) {
    Effects if_accepted;
    job.take_plan(*planned, if_accepted);
    refuse_if_over_quota(job, user);
  } else if (!request.wait_for_workers()) {
    refuse_if_unpreparable(job);
  }
  reply.set_job(remember(std::move(job)).id());
  effects.store_jobs.insert(reply.job());
  effects.log.push_back(fmt::format("{} submitted by {}: {}", reply.job(), user.name, request.job().name()));
  schedule(now, effects);
  return reply;
}

Job* Cluster::launched_by_others(const v1::SubmitRequest& request, const std::string& owner, Time now) {
  const auto found = sequence_by_launch_.find(owner + " " + request.launch().key());
  if (found == sequence_by_launch_.end()) return nullptr;
  Job& job = jobs_.at(found->second);
  return joins(job.record(), request, now) ? &job : nullptr;
}

// Replaces the names in `after` with ids.
void Cluster::resolve_awaited_jobs(const User& user, v1::JobRecord& record) const {
  for (std::string& name : *record.mutable_job()->mutable_after()) {
    const Job* other = nullptr;
    try {
      other = &job_for(user, Right::kSee, name);
    } catch (const InputError& error) {
      throw JobError(
          "after", "after: {}{}", error.what(),
          name.find(',') != std::string::npos ? ". Put several jobs in brackets, as in [job-1, job-2]" : "");
    }
    name = other->id();
    if (other->spec().has_upload() && record.job().has_upload() && record.notices().empty())
      record.add_notices(fmt::format(
          "an uploaded job has a folder of its own, so this one sees only what {} writes to shared storage",
          name));
    if (!other->is_over()) {
      record.add_awaited_jobs(name);
    } else if (other->record().state() != v1::JOB_STATE_SUCCEEDED) {
      throw JobError("after",
                     "after names {}, which has ended as {}; submit that job again, or remove it from after",
                     name, name_of(other->record().state()));
    }
  }
}

void Cluster::refuse_if_full_or_clashing(const v1::JobRecord& record) const {
  const auto own =
      std::ranges::count_if(active_, [&](const Job* job) { return job->record().owner() == record.owner(); });
  if (active_.size() >= kMaxActiveJobs || own >= kMaxActiveJobsOfAnOwner) {
    throw JobError(
        "", "{} jobs are queued or running, {} of them yours. The limits are {} and {}; wait for some to end",
        active_.size(), own, kMaxActiveJobs, kMaxActiveJobsOfAnOwner);
  }
  if (task_of(record.job()).runs_user_program) return;  // what it writes in its output is its own business

  // Newest first, so that each job is reached after all those that wait for it.
  std::set<std::string> earlier(record.awaited_jobs().begin(), record.awaited_jobs().end());
  for (auto at = active_.rbegin(); at != active_.rend(); ++at) {
    const Job& other = **at;
    if (!earlier.empty() && earlier.contains(other.id())) {
      earlier.insert(other.record().awaited_jobs().begin(), other.record().awaited_jobs().end());
    } else if (!other.task().runs_user_program && other.spec().output() == record.job().output()) {
      throw JobError(
          "output",
          "{0} is in use by {1}, which has not ended; cancel it, choose another output, or set 'after: {1}'",
          record.job().output(), other.id());
    }
  }
}

void Cluster::refuse_if_unpreparable(const Job& job) const {
  if (!view().errand_runners(job).empty()) return;
  if (const std::string& user = job.spec().unix_user(); !user.empty())
    throw JobError("", "this token's jobs run as {}, which takes a worker that is root, and there is none",
                   user);
  if (const std::string& name = job.spec().model().name(); !name.empty())
    throw JobError("model.name", "no worker is there to download {}; start one, or pass --wait-for-workers",
                   name);
  throw JobError("model.path", "model.path: {} is not on this machine, and no worker is there to read it",
                 job.spec().model().path());
}

}  // namespace tlcoord
