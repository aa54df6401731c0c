// How a job waits in the queue, and makes room for another.

#include "common/base/text.h"
#include "common/plan/memory.h"
#include "common/spec/job_check.h"
#include "common/spec/names.h"
#include "coordinator/core/job.h"
#include "proto/job.proto.h"
#include "proto/job/fault_tolerance.proto.h"
#include "proto/job/parallel.proto.h"
#include "proto/job/resources.proto.h"

namespace tlcoord {

const std::string& Job::shape() {
  if (shape_.empty()) {
    const v1::Plan& plan = record_.plan();
    shape_ =
        fmt::format("{} {} {} {} {} {} {}", task().name, device_memory_needed(plan), offloaded_bytes(plan),
                    spec().fault_tolerance().snapshot_every_steps(), spec().unix_user(),
                    spec().resources().SerializeAsString(), spec().parallel().SerializeAsString());
  }
  return shape_;
}

void Job::wait_like(const Job& other) {
  wait(other.record_.reason());
  holders_ = other.holders_;
}

void Job::note_first_in_line(Time now, Effects& effects) {
  if (record_.first_in_line_ms() != 0) return;
  record_.set_first_in_line_ms(unix_ms(now));
  effects.store_jobs.insert(id());
}

void Job::note_holders(std::vector<v1::Holder> holders) {
  holders_ = std::make_shared<const std::vector<v1::Holder>>(std::move(holders));
}

std::vector<v1::Holder> Job::holders() const {
  return holders_ && queue_position() > 0 ? *holders_ : std::vector<v1::Holder>();
}

void Job::follow_awaited_jobs(const std::map<int64_t, Job>& jobs, Effects& effects) {
  if (record_.awaited_jobs().empty() || is_ending()) return;
  std::vector<std::string> unfinished;
  for (const std::string& other_id : record_.awaited_jobs()) {
    const v1::JobState state = jobs.at(sequence_of(other_id)).record().state();
    if (!is_final(state)) {
      unfinished.push_back(other_id);
    } else if (state != v1::JOB_STATE_SUCCEEDED) {
      return end(v1::JOB_STATE_CANCELLED,
                 fmt::format("it was to run after {}, which {}", other_id,
                             state == v1::JOB_STATE_FAILED ? "failed" : "was cancelled"),
                 effects);
    }
  }
  if (std::ssize(unfinished) < record_.awaited_jobs_size()) effects.store_jobs.insert(id());
  record_.mutable_awaited_jobs()->Assign(unfinished.begin(), unfinished.end());
  if (unfinished.empty()) return;
  wait(fmt::format("waiting for {}{} to succeed", unfinished[0],
                   unfinished.size() > 1 ? fmt::format(" and {} more", unfinished.size() - 1) : ""));
}

void Job::preempt(const Job& other, bool only_shrinks, Time now, Effects& effects) {
  TL_ASSERT(is_restartable(spec()) && !is_stopping());
  record_.mutable_attempt()->set_preempted_for(other.id());
  record_.set_preemptions(record_.preemptions() + 1);
  record_.set_preempted_ms(unix_ms(now));
  const std::string how = fmt::format("{} for {} of {}", only_shrinks ? "shrunk" : "preempted", other.id(),
                                      other.record().owner());
  add_notice(fmt::format("attempt {} was {}", record_.attempt().number(), how));
  move("it is " + how, effects);
}

}  // namespace tlcoord
