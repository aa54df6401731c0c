#include "coordinator/web/monitor.h"

#include <algorithm>

#include "common/base/log.h"
#include "proto/job/monitoring.proto.h"

namespace tlcoord {
namespace {

constexpr Milliseconds kLookPeriod{50};
constexpr double kSecondsBetweenSaves = 10;
constexpr double kSecondsBetweenLooksAtQueue = 1;
constexpr double kSecondsShownAfterEnd = 300;  // so that a scrape finds the final figures
constexpr int64_t kMaxHistoryBytes = 16 << 20;

// Just after the coordinator starts, a job's stored progress may be behind its curve, until its nodes report.
bool awaits_nodes(const Cluster& cluster, const Job& job) {
  const auto& allocations = job.record().attempt().allocations();
  return job.holds_slots() &&
         std::any_of(allocations.begin(), allocations.end(), [&](const v1::Allocation& allocation) {
           return !cluster.is_connected(allocation.node());
         });
}

// How many of the validations in `now` the history has from `before`. A step that is done again may have
// another loss.
int count_known(const v1::Progress& now, const v1::Progress& before) {
  for (int count = now.validations_size(); count > 0; --count) {
    const v1::ValidationPoint& point = now.validations(count - 1);
    const auto is_same = [&](const v1::ValidationPoint& other) {
      return other.step() == point.step() && other.loss() == point.loss();
    };
    if (std::any_of(before.validations().begin(), before.validations().end(), is_same)) return count;
  }
  return 0;
}

}  // namespace

Monitor::Monitor(Coordinator& coordinator) : coordinator_(coordinator) {
  coordinator.change([&](Cluster& cluster, Time, Effects&) {
    cluster.note_monitor();
    for (const auto& [sequence, job] : cluster.jobs()) {
      if (!job.is_over() && !job.spec().monitoring().disabled()) watches_[job.id()].history = load(job.id());
      newest_job_ = sequence;
    }
  });
  thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
}

void Monitor::run(const std::stop_token& stop) {
  for (bool is_last = false; !is_last;) {
    std::this_thread::sleep_for(kLookPeriod);
    is_last = stop.stop_requested();
    for (Sample& sample : take_due_samples()) record(std::move(sample));
    save(is_last);
    const std::lock_guard lock(mutex_);
    std::erase_if(watches_, [](const auto& entry) {
      return is_final(entry.second.latest.state) &&
             seconds_since(entry.second.sampled_at) > kSecondsShownAfterEnd;
    });
  }
}

std::vector<Sample> Monitor::take_due_samples() {
  std::vector<Sample> samples;
  std::vector<std::string> forgotten;  // before their end was seen
  const bool looks_at_queue = seconds_since(looked_at_queue_) >= kSecondsBetweenLooksAtQueue;
  if (looks_at_queue) looked_at_queue_ = Clock::now();
  coordinator_.read([&](const Cluster& cluster) {
    for (const auto& [id, watch] : watches_) {
      if (is_final(watch.latest.state)) continue;
      // The queue may be long, and its jobs have nothing to sample.
      const bool was_queued = !watch.latest.id.empty() && watch.latest.state == v1::JOB_STATE_QUEUED;
      if (was_queued && !looks_at_queue && !cluster.engaged_jobs().contains(watch.sequence)) continue;
      const Job* job = cluster.find_job(id);
      if (job == nullptr) {
        forgotten.push_back(id);
        continue;
      }
      if (was_queued && job->record().state() == v1::JOB_STATE_QUEUED) continue;
      if (watch.latest.id.empty() && awaits_nodes(cluster, *job)) continue;
      if (watch.latest.id.empty() || job->record().state() != watch.latest.state ||
          job->record().progress().validation_step() != watch.latest.progress.validation_step() ||
          Clock::now() - watch.sampled_at >= Milliseconds(job->spec().monitoring().interval_ms()))
        samples.push_back(take_sample(cluster, *job));
    }
    for (auto at = cluster.jobs().upper_bound(newest_job_); at != cluster.jobs().end(); ++at) {
      if (!at->second.spec().monitoring().disabled()) samples.push_back(take_sample(cluster, at->second));
      newest_job_ = at->first;
    }
  });
  const std::lock_guard lock(mutex_);
  for (const std::string& id : forgotten) watches_.erase(id);
  return samples;
}

void Monitor::record(Sample sample) {
  const std::lock_guard lock(mutex_);
  Watch& watch = watches_[sample.id];
  watch.sequence = sequence_of(sample.id);
  const Time now = Clock::now();
  if (sample.attempt != watch.latest.attempt) {
    watch.history.add_restarts(sample.attempt, sample.step_at_start);
    watch.last_step.reset();
    watch.is_saved = false;
  }
  const v1::Progress& progress = sample.progress;
  if (sample.has_new_step && (!watch.last_step || watch.last_step->first != progress.step())) {
    History::Point point{progress.step(),
                         progress.has_loss() && std::isfinite(progress.loss()) ? progress.loss() : NAN};
    if (progress.tokens_per_second() > 0) point.tokens_per_second = progress.tokens_per_second();
    if (progress.has_lr()) point.lr = progress.lr();
    if (progress.has_gradient_norm()) point.gradient_norm = progress.gradient_norm();
    if (progress.has_routing()) {
      point.aux_loss = progress.routing().aux_loss();
      point.max_expert_load = progress.routing().max_expert_load();
      point.min_expert_load = progress.routing().min_expert_load();
    }
    if (watch.last_step && watch.last_step->first < progress.step())
      point.steps_per_second =
          (progress.step() - watch.last_step->first) / to_seconds(now - watch.last_step->second);
    watch.history.add(point);
    watch.last_step = {progress.step(), now};
    watch.is_saved = false;
  }
  for (int at = count_known(progress, watch.latest.progress); at < progress.validations_size(); ++at) {
    watch.history.add_validation(progress.validations(at));
    watch.is_saved = false;
  }
  watch.latest = std::move(sample);
  watch.sampled_at = now;
}

void Monitor::save(bool all) {
  for (auto& [id, watch] : watches_) {
    const bool is_due =
        all || is_final(watch.latest.state) || seconds_since(watch.saved_at) >= kSecondsBetweenSaves;
    if (watch.is_saved || !is_due) continue;
    watch.is_saved = true;
    watch.saved_at = Clock::now();
    try {
      make_folders(path_of(id).parent_path());
      write_file_atomically(path_of(id), watch.history.to_json().dump(), 0600);
    } catch (const FileError& error) {
      log::warning("{}'s plots are not saved: {}", id, error.what());
    }
  }
}

History Monitor::load(const std::string& job) const {
  try {
    if (path_exists(path_of(job))) return {read_file(path_of(job), kMaxHistoryBytes), path_of(job)};
  } catch (const InputError& error) {
    log::warning("{}'s plots are lost: {}", job, error.what());
  }
  return {};
}

std::vector<Sample> Monitor::latest_samples() {
  const std::lock_guard lock(mutex_);
  std::vector<Sample> samples;
  for (const auto& [id, watch] : watches_) {
    if (!watch.latest.id.empty()) samples.push_back(watch.latest);
  }
  return samples;
}

History Monitor::history_of(const std::string& job) {
  {
    const std::lock_guard lock(mutex_);
    if (const auto watch = watches_.find(job); watch != watches_.end()) return watch->second.history;
  }
  return load(job);
}

}  // namespace tlcoord
