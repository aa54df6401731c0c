#pragma once

#include "worker/engine/comm/communicator.h"

namespace tlcoord {

// A base for what changes some of a group's calls.
class Forwarding : public Communicator {
 public:
  explicit Forwarding(std::unique_ptr<Communicator> group) : group_(std::move(group)) {}

  int rank() const override { return group_->rank(); }
  int size() const override { return group_->size(); }
  Traffic traffic() const override { return group_->traffic(); }
  Position position() const override { return group_->position(); }

  void all_reduce(Tensor tensor, Reduction reduction, Stream& stream) override {
    group_->all_reduce(tensor, reduction, stream);
  }
  void reduce_scatter(Tensor tensor, Reduction reduction, Stream& stream) override {
    group_->reduce_scatter(tensor, reduction, stream);
  }
  void all_gather(Tensor tensor, Stream& stream) override { group_->all_gather(tensor, stream); }
  void broadcast(Tensor tensor, int root, Stream& stream) override {
    group_->broadcast(tensor, root, stream);
  }
  void barrier(Stream& stream) override { group_->barrier(stream); }
  void exchange(std::vector<Message> messages, Stream& stream) override {
    group_->exchange(std::move(messages), stream);
  }

 protected:
  Communicator& group() const { return *group_; }

 private:
  std::unique_ptr<Communicator> group_;
};

}  // namespace tlcoord
