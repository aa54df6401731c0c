// How a job asks for its plans and takes the results.

#include "common/base/text.h"
#include "coordinator/core/job.h"
#include "proto/errand.proto.h"
#include "proto/job/data.proto.h"
#include "proto/job/model.proto.h"
#include "proto/job/upload.proto.h"

namespace tlcoord {

bool Job::needs_config() const {
  return !is_over() && task().has_model && spec().model().config_json().empty();
}

void Job::ask_for_plan(const std::vector<Capacity>& idle, int64_t capacity_version, Effects& effects) {
  if (planning_.is_pending) return;
  const bool may_settle =
      !record_.wait_for_workers() || (!needs_preparation() && place(with_device_for(spec(), idle), 0, idle));
  if (may_settle ? planning_.capacity_version == capacity_version : planning_.is_checked) return;
  if (may_settle) planning_.capacity_version = capacity_version;
  planning_.is_pending = true;
  effects.plans.push_back(
      {id(), ++planning_.serial, spec(), may_settle ? std::optional(idle) : std::nullopt});
}

void Job::ask_for_size(int size, Effects& effects) {
  if (std::exchange(planning_.is_pending, true)) return;
  effects.plans.push_back({id(), ++planning_.serial, spec(), std::nullopt, record_.plan(), size});
}

void Job::take_plan(const PlanResult& result, Effects& effects) {
  if (is_ending() || result.request.serial != planning_.serial) return;
  planning_.is_pending = false;
  if (result.request.to_resize && result.plan) {
    planning_.by_size[result.request.size] = *result.plan;
    return;
  }
  if (result.error && (result.is_hopeless || !record_.wait_for_workers())) {
    if (!holds_slots()) refuse(*result.error, effects);
    return;
  }
  planning_.is_checked = true;
  planning_.problem = result.error ? result.error->what() : "";
  for (const std::string& notice : result.notices) add_notice(notice);
  effects.store_jobs.insert(id());
  if (!result.plan) return;
  // The prepare step may yet find that the job needs another plan.
  if (needs_preparation()) *record_.mutable_submitted() = spec();
  shape_.clear();
  v1::Job settled = result.settled;
  // A plan that was asked for before the job was taken lacks what the coordinator has filled in since.
  *settled.mutable_after() = spec().after();
  if (spec().has_upload()) *settled.mutable_upload() = spec().upload();
  *record_.mutable_job() = std::move(settled);
  *record_.mutable_plan() = *result.plan;
}

void Job::take_preparation(const v1::Preparation& preparation, Effects& effects) {
  *record_.mutable_preparation() = preparation;
  record_.mutable_preparation()->clear_config_json();
  record_.mutable_preparation()->clear_notices();
  record_.mutable_preparation()->clear_settled();
  for (const std::string& notice : preparation.notices()) add_notice(notice);
  effects.store_jobs.insert(id());

  const bool keeps_plan =
      record_.has_plan() && (preparation.sequence_length() == 0 ||
                             preparation.sequence_length() == record_.plan().sequence_length());
  const bool needs_packing =
      record_.plan().has_even_sequences() && preparation.settled().data().has_examples();
  if (!keeps_plan || needs_packing || preparation.settled().has_lora()) {
    if (record_.has_submitted()) *record_.mutable_job() = record_.submitted();
    record_.clear_plan();
    planning_ = {.serial = planning_.serial + 1};
  }
  record_.clear_submitted();
  shape_.clear();
  if (preparation.settled().has_lora())
    record_.mutable_job()->clear_lora();  // a merge would repeat its targets
  record_.mutable_job()->MergeFrom(preparation.settled());
  if (spec().model().config_json().empty())
    record_.mutable_job()->mutable_model()->set_config_json(preparation.config_json());
  record_.mutable_job()->mutable_data()->set_sequence_length(preparation.sequence_length());
}

void Job::refuse(const JobError& error, Effects& effects) {
  record_.mutable_refusal()->set_key(error.key());
  record_.mutable_refusal()->set_message(printable(error.what()));
  end(v1::JOB_STATE_FAILED, record_.refusal().message(), effects);
}

}  // namespace tlcoord
