#include "worker/engine/comm/host_communicator.h"

#include <bit>

#include "worker/engine/comm/host_reduction.h"

namespace tlcoord {

void HostCommunicator::all_reduce(Tensor tensor, Reduction reduction, Stream& stream) {
  enqueue(stream, "all-reduce", 1, tensor.bytes(), [=, this] {
    const bool is_small = tensor.bytes() <= kSmallBytes;
    if (algorithm_ == Algorithm::kRing) {
      ring(tensor, reduction);
    } else if (algorithm_ == Algorithm::kTree || (size_ > 2 && is_small)) {
      tree(tensor, reduction);
    } else if (is_small) {
      swap_and_combine(tensor, reduction);
    } else {
      sum_in_pieces(tensor, reduction);
    }
    finish_reduction(tensor, reduction, size_);
  });
}

void HostCommunicator::reduce_scatter(Tensor tensor, Reduction reduction, Stream& stream) {
  enqueue(stream, "reduce-scatter", 1, tensor.bytes(), [=, this] {
    const int64_t total = tensor.elements() / size_;
    const int64_t most = ceil_div(piece_bytes_, size_ * size_of(tensor.dtype));
    for (int64_t index = 0; index < ceil_div(total, most); ++index)
      combine_parts([&](int member) { return shard(tensor, member).flat(chunk(total, most, index)); },
                    reduction);
    finish_reduction(shard(tensor, rank_), reduction, size_);
  });
}

void HostCommunicator::all_gather(Tensor tensor, Stream& stream) {
  enqueue(stream, "all-gather", 1, shard(tensor, rank_).bytes(), [=, this] { gather_parts(tensor); });
}

void HostCommunicator::broadcast(Tensor tensor, int root, Stream& stream) {
  enqueue(stream, "broadcast", 1, tensor.bytes(), [=, this] { spread(tensor, root); });
}

void HostCommunicator::barrier(Stream& stream) {
  enqueue(stream, "barrier", 1, 0, [this] {
    float nothing = 0;
    tree({reinterpret_cast<std::byte*>(&nothing), DType::kFloat32, 1, 1}, Reduction::kSum);
  });
}

void HostCommunicator::exchange(std::vector<Message> messages, Stream& stream) {
  enqueue(stream, "transfer", std::ssize(messages), bytes_in(messages),
          [this, messages] { transfer_any(messages); });
}

// A ring all-reduce: a reduce-scatter, and then an all-gather.
void HostCommunicator::ring(const Tensor& tensor, Reduction reduction) {
  for (int round = 0; round < 2 * (size_ - 1); ++round) {
    const Tensor leaving = part_of(tensor, (rank_ + 2 * size_ - round) % size_);
    const Tensor coming = part_of(tensor, (rank_ + 2 * size_ - round - 1) % size_);
    const bool gathers_terms = round < size_ - 1;
    const Tensor received = gathers_terms ? inbox(coming) : coming;
    transfer_any({{true, (rank_ + 1) % size_, leaving}, {false, (rank_ + size_ - 1) % size_, received}});
    if (gathers_terms) combine(reduction, coming, coming, received);
  }
}

void HostCommunicator::gather_parts(const Tensor& tensor) {
  std::vector<Message> messages;
  for (int step = 1; step < size_; ++step) {
    const int from = (rank_ + size_ - step) % size_;
    messages.push_back({true, (rank_ + step) % size_, part_of(tensor, rank_)});
    messages.push_back({false, from, part_of(tensor, from)});
  }
  transfer_any(std::move(messages));
}

// Down a binomial tree: a member's parent lies as far before it as its place's lowest bit says.
void HostCommunicator::spread(const Tensor& tensor, int root) {
  const int place = (rank_ + size_ - root) % size_;
  const int lowest_bit =
      place == 0 ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(size_))) : place & -place;
  if (place != 0) transfer_any({{false, (rank_ + size_ - lowest_bit) % size_, tensor}});
  std::vector<Message> to_children;
  for (int distance = lowest_bit / 2; distance > 0; distance /= 2) {
    if (place + distance < size_) to_children.push_back({true, (rank_ + distance) % size_, tensor});
  }
  transfer_any(std::move(to_children));
}

void HostCommunicator::tree(const Tensor& tensor, Reduction reduction) {
  for (int distance = 1; distance < size_; distance *= 2) {
    if ((rank_ & distance) != 0) {
      transfer_any({{true, rank_ - distance, tensor}});
      break;
    }
    if (rank_ + distance >= size_) continue;
    const Tensor received = inbox(tensor);
    transfer_any({{false, rank_ + distance, received}});
    combine(reduction, tensor, tensor, received);
  }
  spread(tensor, 0);
}

void HostCommunicator::swap_and_combine(const Tensor& tensor, Reduction reduction) {
  const Tensor received = inbox(tensor);
  transfer_any({{true, 1 - rank_, tensor}, {false, 1 - rank_, received}});
  rank_ == 0 ? combine(reduction, tensor, tensor, received) : combine(reduction, tensor, received, tensor);
}

void HostCommunicator::sum_in_pieces(const Tensor& tensor, Reduction reduction) {
  const int64_t most = piece_bytes_ / size_of(tensor.dtype);
  for (int64_t index = 0; index < ceil_div(tensor.elements(), most); ++index) {
    const Tensor piece = tensor.flat(chunk(tensor.elements(), most, index));
    combine_parts([&](int member) { return part_of(piece, member); }, reduction);
    gather_parts(piece);
  }
}

// Each member gets every term of its own part.
void HostCommunicator::combine_parts(const std::function<Tensor(int member)>& part, Reduction reduction) {
  const Tensor own = part(rank_);
  const Tensor received = inbox(own, size_ - 1);
  std::vector<Tensor> terms(size_, own);
  std::vector<Message> messages;
  for (int step = 1; step < size_; ++step) {
    const int to = (rank_ + step) % size_;
    const int from = (rank_ + size_ - step) % size_;
    messages.push_back({true, to, part(to)});
    messages.push_back({false, from, terms[from] = received.row_range({step - 1, step})});
  }
  transfer_any(std::move(messages));
  for (int distance = 1; distance < size_; distance *= 2) {
    for (int member = 0; member + distance < size_; member += 2 * distance)
      combine(reduction, 2 * distance >= size_ ? own : terms[member], terms[member],
              terms[member + distance]);
  }
}

void HostCommunicator::transfer_any(std::vector<Message> messages) {
  std::erase_if(messages, [](const Message& message) { return message.tensor.elements() == 0; });
  if (!messages.empty()) transfer(messages);
}

Tensor HostCommunicator::part_of(const Tensor& tensor, int member) const {
  return tensor.flat(even_share(tensor.elements(), size_, member));
}

Tensor HostCommunicator::inbox(const Tensor& like, int64_t rows) {
  inbox_.resize(std::max<size_t>(inbox_.size(), rows * like.bytes()));
  return {inbox_.data(), like.dtype, rows, like.elements()};
}

void HostCommunicator::enqueue(Stream& stream, const char* what, int64_t operations, int64_t bytes,
                               std::function<void()> operation) {
  stream.run_on_host([=, this, operation = std::move(operation)] {
    ++begun_;
    inside_ = what;
    const Time start = Clock::now();
    try {
      operation();
    } catch (const std::exception& error) {
      throw PeerError("a peer left or exceeded communication.timeout during the {} group's {}: {}", name_,
                      what, error.what());
    }
    inside_ = nullptr;
    traffic_ = {traffic_.operations + operations, traffic_.bytes + bytes,
                traffic_.seconds + seconds_since(start)};
  });
}

}  // namespace tlcoord
