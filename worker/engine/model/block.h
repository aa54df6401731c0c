#pragma once

#include <optional>

#include "worker/engine/comm/communicator.h"
#include "worker/engine/model/parameters.h"
#include "worker/engine/model/token_batch.h"
#include "worker/engine/model/workspace.h"

namespace tlcoord {

// What a block needs to run one micro-batch on one rank.
struct Frame {
  Device& device;
  ModelKernels& kernels;
  Communicator& tp;
  Communicator& cp;
  Communicator& ep;
  const Parameters& parameters;
  const Workspace& workspace;
  int slot = 0;  // that holds the micro-batch's saved activations
  // The zero-bubble schedule: `backward` leaves weight gradients to `deferred_backward`.
  bool defers_weight_gradients = false;
  bool overlaps = false;    // TP collectives and EP all-to-alls may run beside matmuls
  std::stop_token abort{};  // looked at between blocks, since a CPU may take long to reach a collective
  BlockPlace place{};       // from ZeRO-2 on
  TokenBatch batch;

  // Indexing a frame turns a place into memory: a Buffer into an activation, or a WeightRef into a weight.
  // A buffer whose rows go with the tokens, cut to this micro-batch's.
  Tensor operator[](const Buffer& buffer) const {
    return whole(buffer).first_rows(buffer.rows * batch.size / workspace.layout().tokens.rows);
  }
  Tensor whole(const Buffer& buffer) const { return workspace.at(buffer, slot); }
  Weight operator[](const WeightRef& weight) const { return parameters.bind(weight, place); }
  // Empty tensors for a parameter that the model lacks, which is how kernels leave a term out.
  Weight operator[](const std::optional<WeightRef>& weight) const {
    return weight ? parameters.bind(*weight, place) : Weight();
  }

  Checkpointing checkpointing() const { return workspace.layout().checkpointing; }
};

// The engine's side of a BlockSpec: explicit forward and backward passes, with no autograd.
//
// x and y are the hidden states before and after the block, [tokens, hidden]. They are the same on every TP
// rank, or under sequence parallelism each has an equal run of their rows. The embedding has no x, and the
// head no y. Gradients are those of the loss summed over tokens, and are added to the parameters' gradients;
// the optimizer divides by the step's token count.
class Block {
 public:
  virtual ~Block() = default;

  // Without y, it only recomputes the activations that `backward` reads.
  virtual void forward(const Frame& frame, Tensor x, std::optional<Tensor> y) = 0;
  // Selective activation checkpointing: recomputes the buffers that were saved as Retention::kCheap.
  virtual void recompute_cheap(const Frame& /*frame*/, Tensor /*x*/) {}
  // Turns `d_hidden` from the gradient of y into the gradient of x. It may overwrite y, which nothing reads
  // any more.
  virtual void backward(const Frame& frame, Tensor x, Tensor y, Tensor d_hidden) = 0;
  // The weight gradients that `backward` deferred.
  virtual void deferred_backward(const Frame& /*frame*/, Tensor /*x*/, Tensor /*y*/) {}
};

}  // namespace tlcoord
