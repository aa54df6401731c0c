#pragma once

#include "common/output/run_record.h"
#include "proto/forward.h"

namespace tlcoord {

// What a training job does with the run that its output folder holds.
struct Continuation {
  bool sets_earlier_aside = false;
  bool is_finished = false;  // no step is left to train
  std::vector<std::string> notices;
};

// Refuses, with an InputError, a job that would overwrite another run, or succeed without doing what it says.
Continuation decide_continuation(const v1::Job& job, const RunRecord& given, const EarlierRun& earlier);

// The peak learning rate of the run that a job would resume, if there is one.
std::optional<double> rate_of(const EarlierRun& earlier);

}  // namespace tlcoord
