#pragma once

#include <memory>
#include <optional>

#include "common/data/samples.h"

// Shuffling, mixing and splitting. None needs a table of samples, so memory does not grow with the corpus.
// Checkpoints resume in these orders, so they never change.
namespace tlcoord {

using SharedSamples = std::shared_ptr<const SampleSource>;

// The sample at `position` of an endless run of epochs, each a permutation that depends on the seed and
// the epoch alone.
int64_t shuffled_index(int64_t position, int64_t count, int64_t seed);

// An endless source: all of `samples` in each epoch, shuffled if there is a seed.
SharedSamples in_epochs(SharedSamples samples, std::optional<int64_t> shuffle_seed);

// An endless source that takes from endless `parts` in proportion to their weights, within a few samples over
// any stretch. Its epoch has as many samples as the parts have together.
SharedSamples mixture_of(std::vector<SharedSamples> parts, const std::vector<double>& weights);

struct SplitSamples {
  SharedSamples kept;
  SharedSamples held_out;
};

// Cuts the samples into `held_out` equal stretches, and holds out one of each, chosen by the seed. Both parts
// keep their order. 0 < held_out < count
SplitSamples split_samples(const SharedSamples& samples, int64_t held_out, int64_t seed);

// The samples of all parts, one part after another.
SharedSamples joined(std::vector<SharedSamples> parts);

}  // namespace tlcoord
