#pragma once

#include "common/data/corpus.h"
#include "common/data/sample_order.h"
#include "proto/forward.h"

namespace tlcoord {

struct ValidationSet {
  std::string name;  // empty if the job has one set and no names
  SharedSamples samples;
};

// The samples that a job's `data` section stands for.
struct Datasets {
  SharedSamples training;  // endless, in the order of training; null without data.train
  std::vector<ValidationSet> validation;
};

// The files that make one source of samples: each entry of a mixture, each named validation set, or else all
// of a key's.
std::vector<Corpus::Files> training_groups(const v1::Data& data, const Corpus::Files& files);
std::vector<Corpus::Files> validation_groups(const v1::Data& data, const Corpus::Files& files);

// Refuses data that gives no sample, and tells of examples that are cut.
Datasets open_datasets(const v1::Job& job, const v1::Inputs& inputs, const TokenCache& cache,
                       int sequence_length, const Notify& notify);

}  // namespace tlcoord
