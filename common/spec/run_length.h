#pragma once

#include <cstdint>

#include "proto/forward.h"

// How long a run is. A job that counts in epochs learns its steps in the prepare step.
namespace tlcoord {

// ceil(epochs × samples / global batch size)
int64_t steps_of_epochs(const v1::Train& train, int64_t samples);

// "train.steps" or "train.epochs", whichever the job goes by.
const char* length_key(const v1::Train& train);

// Sets train.steps, and the counts of the learning rate's schedule that follow from it.
void settle_steps(int64_t steps, v1::Train& train);

}  // namespace tlcoord
