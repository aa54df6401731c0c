#pragma once

#include "common/base/encoding.h"
#include "common/plan/parameter_layout.h"

namespace tlcoord {

// How the replicas reduce a bucket of gradients.
enum class SumMethod {
  kDirect,     // one all-reduce or reduce-scatter
  kHalved,     // the same in bf16
  kGathered,   // each gathers every replica's encoding, and adds them up
  kScattered,  // each adds up the encodings of one shard, and all-gathers an encoding of the sum
  kLowRank,    // PowerSGD: an all-reduce of each of two thin factors
};

// A run of the gradient arena that is summed in one go.
struct Bucket {
  Range span;
  int64_t ready_after = 0;  // this block's backward pass
  SumMethod method = SumMethod::kDirect;
  bool is_compressed = false;
  WeightKind kind = WeightKind::kDense;
};

// In the order in which the backward pass completes them.
std::vector<Bucket> cut_into_buckets(const v1::Plan& plan, const ParameterLayout& layout);

Encoding encoding_of(const v1::Plan& plan, const Bucket& bucket, int64_t elements);

// PowerSGD takes the matrices that begin in a bucket, each as leftᵀ · right.
struct Factors {
  const ParameterShard* shard;
  int64_t rank;
  Range left;   // [rank, rows] in the bucket's buffer, in elements
  Range right;  // [rank, cols] among the bucket's right factors, which are kept from step to step
};
std::vector<Factors> factors_of(const v1::Plan& plan, const ParameterLayout& layout, const Bucket& bucket);

// The rounds of communication that a method has. That many buckets are in flight at once.
int turns_of(const v1::Plan& plan, SumMethod method);

// The memory that gradient reduction takes beside the gradients.
struct SyncMemory {
  int64_t error_elements = 0;   // what compression has lost so far; laid out as the gradients
  int64_t factor_elements = 0;  // all right factors, in the order of their matrices
  int64_t buffer_bytes = 0;     // for one bucket
  int buffers = 0;

  int64_t residual_elements() const { return error_elements + factor_elements; }
};
SyncMemory lay_out_sync(const v1::Plan& plan, const ParameterLayout& layout);

}  // namespace tlcoord
