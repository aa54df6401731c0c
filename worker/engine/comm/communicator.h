#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <stop_token>
#include "common/base/time.h"
#include "worker/engine/device/stream.h"
#include "worker/engine/device/tensor.h"

namespace tlcoord {

// A peer failed or went silent. The cause is elsewhere.
class PeerError : public Error {
 public:
  using Error::Error;
};

// An attempt is aborted once it has failed anywhere. Whatever waits for a peer then throws at once.
inline void throw_if_aborted(const std::stop_token& abort) {
  if (abort.stop_requested()) throw PeerError("the attempt was aborted");
}

enum class Reduction { kSum, kMean, kMax, kMin, kProduct };

enum class Algorithm { kAdaptive, kRing, kTree, kHierarchical };  // of an all-reduce, as v1::Algorithm

// Up to here a collective's time goes to latency, not to bytes.
inline constexpr int64_t kSmallBytes = 64 << 10;

struct Message {
  bool is_send = false;
  int peer = 0;  // within the group
  Tensor tensor;
};

// What an all-to-all sends to one member, or receives from one.
struct MemberPart {
  int member = 0;
  Tensor tensor;
};

inline int64_t bytes_in(const std::vector<Message>& messages) {
  int64_t bytes = 0;
  for (const Message& message : messages) bytes += message.tensor.bytes();
  return bytes;
}

// Each collective, send and receive counts once, with this rank's payload.
struct Traffic {
  int64_t operations = 0;
  int64_t bytes = 0;
  double seconds = 0;
};

// How far a rank has come in a group's calls.
struct Position {
  int64_t begun = 0;
  const char* inside = nullptr;  // the kind of call that it has not finished
};

// A group of ranks. Calls are ordered on the given stream, and every member makes them in the same order.
// They work in place; where shards are named, the tensor is size() equal ones. In a group of one they do
// nothing. Reductions take floating-point tensors.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Every member gets the same bits, whatever the timing.
  virtual void all_reduce(Tensor tensor, Reduction reduction, Stream& stream) = 0;
  // Each member gets the result for its own shard.
  virtual void reduce_scatter(Tensor tensor, Reduction reduction, Stream& stream) = 0;
  // Each member gives its own shard, and gets all.
  virtual void all_gather(Tensor tensor, Stream& stream) = 0;
  virtual void broadcast(Tensor tensor, int root, Stream& stream) = 0;
  // Later work on the stream waits until every member's stream has come this far.
  virtual void barrier(Stream& stream) = 0;
  // Starts the messages together and waits for all. They have no tags, and pair up in order for each peer.
  virtual void exchange(std::vector<Message> messages, Stream& stream) = 0;

  // Each member gets its own shard from the root.
  void scatter(Tensor tensor, int root, Stream& stream) { exchange(with_root(tensor, root, true), stream); }
  // Each member gives its own shard to the root.
  void gather(Tensor tensor, int root, Stream& stream) { exchange(with_root(tensor, root, false), stream); }

  // An all-to-all of any sizes. The parts that two members have for each other pair up in order, and have the
  // same size at both ends. A member may have several parts for another, or none. The caller copies those
  // that it has for itself.
  virtual void all_to_all_v(const std::vector<MemberPart>& outgoing, const std::vector<MemberPart>& incoming,
                            Stream& stream) {
    std::vector<Message> messages;
    for (const bool is_send : {false, true}) {
      for (const MemberPart& part : is_send ? outgoing : incoming) {
        if (part.member != rank()) messages.push_back({is_send, part.member, part.tensor});
      }
    }
    exchange(std::move(messages), stream);
  }
  // Shard m of `from` goes to member m, and what member m sends becomes shard m of `to`. The caller copies
  // its own shard.
  void all_to_all(Tensor from, Tensor to, Stream& stream) {
    std::vector<MemberPart> outgoing;
    std::vector<MemberPart> incoming;
    for (int step = 1; step < size(); ++step) {
      const int next = (rank() + step) % size();
      const int previous = (rank() + size() - step) % size();
      outgoing.push_back({next, shard(from, next)});
      incoming.push_back({previous, shard(to, previous)});
    }
    all_to_all_v(outgoing, incoming, stream);
  }

  Tensor shard(const Tensor& tensor, int member) const {
    TL_ASSERT(tensor.elements() % size() == 0);
    return tensor.flat(even_share(tensor.elements(), size(), member));
  }

  // Read it only while no call is in flight.
  virtual Traffic traffic() const = 0;
  // Any thread may ask, at any time.
  virtual Position position() const = 0;

 private:
  std::vector<Message> with_root(const Tensor& tensor, int root, bool root_sends) const {
    if (rank() != root) return {{!root_sends, root, shard(tensor, rank())}};
    std::vector<Message> messages;
    for (int member = 0; member < size(); ++member) {
      if (member != root) messages.push_back({root_sends, member, shard(tensor, member)});
    }
    return messages;
  }
};

// The group of one, for every backend.
class Alone : public Communicator {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  void all_reduce(Tensor /*tensor*/, Reduction /*reduction*/, Stream& /*stream*/) override {}
  void reduce_scatter(Tensor /*tensor*/, Reduction /*reduction*/, Stream& /*stream*/) override {}
  void all_gather(Tensor /*tensor*/, Stream& /*stream*/) override {}
  void broadcast(Tensor /*tensor*/, int /*root*/, Stream& /*stream*/) override {}
  void barrier(Stream& /*stream*/) override {}
  void exchange(std::vector<Message> /*messages*/, Stream& /*stream*/) override {}
  Traffic traffic() const override { return {}; }
  Position position() const override { return {}; }
};

// One rank, as its peers see it.
struct Endpoint {
  int rank = 0;
  std::string node;
  std::string address;  // an IP address of this node that its peers can reach
  Milliseconds timeout{};
  Algorithm algorithm = Algorithm::kAdaptive;
  std::stop_token abort{};  // ends every call of its communicators, which are then of no more use
};

inline int place_of(int rank, const std::vector<int>& members) {
  return static_cast<int>(std::find(members.begin(), members.end(), rank) - members.begin());
}

// Joins the group of these world ranks, one of which is the caller's. With a `parent`, all of the parent's
// members make the call together, each with its own group, and no call on the parent may be in flight. NCCL
// then splits the parent, which is much quicker than a new rendezvous.
using Connect = std::function<std::unique_ptr<Communicator>(
    const std::string& name, const std::vector<int>& members, Communicator* parent)>;

}  // namespace tlcoord
