#pragma once

#include <atomic>

#include "worker/engine/comm/communicator.h"

namespace tlcoord {

// Every collective on host memory, built from a transport's messages. All algorithms except the ring add
// their terms in the same order: neighbours first, then neighbouring pairs. So the adaptive choice of an
// algorithm never changes a bit of the result.
class HostCommunicator : public Communicator {
 public:
  // A large all-reduce is cut into chunks of `piece_bytes`, so that with a fast transport each stays in the
  // cache.
  HostCommunicator(std::string name, int rank, int size, Algorithm algorithm, int64_t piece_bytes = 8 << 20)
      : name_(std::move(name)), rank_(rank), size_(size), algorithm_(algorithm), piece_bytes_(piece_bytes) {}

  int rank() const final { return rank_; }
  int size() const final { return size_; }
  Traffic traffic() const final { return traffic_; }
  Position position() const final { return {begun_, inside_}; }

  void all_reduce(Tensor tensor, Reduction reduction, Stream& stream) final;
  void reduce_scatter(Tensor tensor, Reduction reduction, Stream& stream) final;
  void all_gather(Tensor tensor, Stream& stream) final;
  void broadcast(Tensor tensor, int root, Stream& stream) final;
  void barrier(Stream& stream) final;
  void exchange(std::vector<Message> messages, Stream& stream) final;

 private:
  // As `exchange`, at once. No message is empty.
  virtual void transfer(const std::vector<Message>& messages) = 0;
  void gather_parts(const Tensor& tensor);
  void spread(const Tensor& tensor, int root);

  void ring(const Tensor& tensor, Reduction reduction);
  void tree(const Tensor& tensor, Reduction reduction);
  void swap_and_combine(const Tensor& tensor, Reduction reduction);
  void sum_in_pieces(const Tensor& tensor, Reduction reduction);
  void combine_parts(const std::function<Tensor(int member)>& part, Reduction reduction);
  void transfer_any(std::vector<Message> messages);
  Tensor part_of(const Tensor& tensor, int member) const;
  Tensor inbox(const Tensor& like, int64_t rows = 1);
  void enqueue(Stream& stream, const char* what, int64_t operations, int64_t bytes,
               std::function<void()> operation);

  std::string name_;
  int rank_;
  int size_;
  Algorithm algorithm_;
  int64_t piece_bytes_;
  std::vector<std::byte> inbox_;
  Traffic traffic_;
  std::atomic<int64_t> begun_ = 0;
  std::atomic<const char*> inside_ = nullptr;
};

}  // namespace tlcoord
