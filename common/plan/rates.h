#pragma once

#include "proto/forward.h"

namespace tlcoord {

// The share of their peak rates that a GPU's matmuls, memory and links reach.
inline constexpr double kShareOfPeak = 0.65;

struct Link {
  double bytes_per_second;
  double latency_seconds;
};

// What one rank achieves.
struct Rates {
  double flops;
  double memory;  // bytes a second, of what no cache holds
  double cache;   // of activations
  double host;    // to and from its memory
  double disk;
  double block_seconds;  // to launch the kernels of one block of a layer
  Link link;
  Link network;
  int ranks_per_node;
};

// On the hardware that the job describes, else on usual hardware.
Rates rates_for(const v1::Job& job, const v1::Plan& plan);

}  // namespace tlcoord
