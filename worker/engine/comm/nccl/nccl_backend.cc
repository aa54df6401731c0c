#include "worker/engine/comm/nccl/nccl_backend.h"

#include <algorithm>
#include <cstdlib>

#include "worker/engine/comm/nccl/environment.h"
#include "worker/engine/comm/nccl/session.h"

namespace tlcoord::cuda {
namespace {

ncclDataType_t type_of(const Tensor& tensor) {
  if (tensor.dtype == DType::kBFloat16) return ncclBfloat16;
  if (tensor.dtype == DType::kFloat64) return ncclFloat64;
  TL_ASSERT(tensor.dtype == DType::kFloat32);
  return ncclFloat32;
}

ncclRedOp_t operator_for(Reduction reduction) {
  switch (reduction) {
    case Reduction::kSum: return ncclSum;
    case Reduction::kMean: return ncclAvg;
    case Reduction::kMax: return ncclMax;
    case Reduction::kMin: return ncclMin;
    case Reduction::kProduct: return ncclProd;
  }
  std::abort();
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(std::shared_ptr<NcclSession> session, NcclSession::Group& group, int rank, int size,
                   Device& device)
      : session_(std::move(session)),
        rank_(rank),
        size_(size),
        token_(device.allocate(sizeof(float))),
        group_(group) {}
  ~NcclCommunicator() override { session_->leave(group_); }

  NcclSession::Group& group() const { return group_; }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  Traffic traffic() const override { return {operations_, bytes_, group_.stopwatch.seconds()}; }
  Position position() const override {
    const char* on_gpu = group_.running;
    return {group_.begun, on_gpu != nullptr ? on_gpu : group_.awaited.load()};
  }

  void all_reduce(Tensor tensor, Reduction reduction, Stream& stream) override {
    issue(stream, "all-reduce", 1, tensor.bytes(), [&](ncclComm_t group, cudaStream_t on) {
      return ncclAllReduce(tensor.data, tensor.data, tensor.elements(), type_of(tensor),
                           operator_for(reduction), group, on);
    });
  }

  void reduce_scatter(Tensor tensor, Reduction reduction, Stream& stream) override {
    const Tensor own = shard(tensor, rank_);
    issue(stream, "reduce-scatter", 1, tensor.bytes(), [&](ncclComm_t group, cudaStream_t on) {
      return ncclReduceScatter(tensor.data, own.data, own.elements(), type_of(own), operator_for(reduction),
                               group, on);
    });
  }

  void all_gather(Tensor tensor, Stream& stream) override {
    const Tensor own = shard(tensor, rank_);
    issue(stream, "all-gather", 1, own.bytes(), [&](ncclComm_t group, cudaStream_t on) {
      return ncclAllGather(own.data, tensor.data, own.bytes(), ncclUint8, group, on);
    });
  }

  void broadcast(Tensor tensor, int root, Stream& stream) override {
    issue(stream, "broadcast", 1, tensor.bytes(), [&](ncclComm_t group, cudaStream_t on) {
      return ncclBroadcast(tensor.data, tensor.data, tensor.bytes(), ncclUint8, root, group, on);
    });
  }

  // NCCL has no barrier, but no member can finish an all-reduce before all have begun it.
  void barrier(Stream& stream) override {
    issue(stream, "barrier", 1, 0, [&](ncclComm_t group, cudaStream_t on) {
      return ncclAllReduce(token_.get(), token_.get(), 1, ncclFloat32, ncclSum, group, on);
    });
  }

  void exchange(std::vector<Message> messages, Stream& stream) override {
    issue(stream, "transfer", std::ssize(messages), bytes_in(messages),
          [&](ncclComm_t group, cudaStream_t on) {
            ncclGroupStart();
            for (const auto& [is_send, peer, tensor] : messages) {
              is_send ? ncclSend(tensor.data, tensor.bytes(), ncclUint8, peer, group, on)
                      : ncclRecv(tensor.data, tensor.bytes(), ncclUint8, peer, group, on);
            }
            return ncclGroupEnd();  // with the first error of any of them
          });
  }

 private:
  template <typename Calls>
  void issue(Stream& stream, const char* what, int64_t operations, int64_t bytes, Calls calls) {
    auto& on = dynamic_cast<CudaStream&>(stream);
    session_->issue(group_, what, on, [&](ncclComm_t group) { return calls(group, on.handle()); });
    operations_ += operations;
    bytes_ += bytes;
  }

  std::shared_ptr<NcclSession> session_;
  int rank_;
  int size_;
  DeviceMemory token_;
  NcclSession::Group& group_;
  int64_t operations_ = 0;
  int64_t bytes_ = 0;
};

class Connector {
 public:
  Connector(Endpoint self, Store& store, CudaDevice& device, Notify notify)
      : self_(std::move(self)), store_(store), device_(device), notify_(std::move(notify)) {}

  std::unique_ptr<Communicator> operator()(const std::string& name, const std::vector<int>& members,
                                           Communicator* parent) {
    const int rank = place_of(self_.rank, members);
    const auto size = static_cast<int>(members.size());
    NcclSession::Group* group = nullptr;
    if (parent != nullptr) {
      group = session_->split(dynamic_cast<NcclCommunicator&>(*parent).group(), name,
                              size > 1 ? members.front() : NCCL_SPLIT_NOCOLOR, rank);
    } else if (size > 1) {
      group = &start_anew(name, members, rank);
    }
    if (group == nullptr) return std::make_unique<Alone>();
    return std::make_unique<NcclCommunicator>(session_, *group, rank, size, device_);
  }

 private:
  // The first member makes the id, since the process that makes it also serves the rendezvous.
  NcclSession::Group& start_anew(const std::string& name, const std::vector<int>& members, int rank) {
    const std::string version = checked_nccl_version(self_);
    if (!session_) session_ = std::make_shared<NcclSession>(device_.alarm(), self_.timeout, self_.abort);
    const auto key = [&](const char* fact) { return fmt::format("{}/{}/{}", name, members.front(), fact); };
    KeyValues first;
    if (rank == 0) {
      const ncclUniqueId made = NcclSession::make_id();
      first = {{key("id"), std::string(made.internal, sizeof(made.internal))},
               {key("version"), version},
               {key("host"), nccl_host_id()}};
      store_.exchange(first, {}, self_.timeout);
    } else {
      first = store_.exchange({}, {key("id"), key("version"), key("host")}, self_.timeout);
    }
    if (first.at(key("version")) != version) {
      throw InputError("NCCL is {} on {} and {} on rank {}'s node; install one version on all nodes", version,
                       self_.node, first.at(key("version")), members.front());
    }
    ncclUniqueId id{};
    first.at(key("id")).copy(id.internal, sizeof(id.internal));
    NcclSession::Group& group = session_->join(name, id, rank, static_cast<int>(members.size()));
    if (first.at(key("host")) != nccl_host_id() && !has_rdma_device_open()) {
      notify_(
          "NCCL uses no RDMA device, so ranks on different nodes talk over plain TCP sockets, which is much "
          "slower than InfiniBand or RoCE; if the nodes have either, see the RDMA section of docs/gpus.md");
    }
    return group;
  }

  Endpoint self_;
  Store& store_;
  CudaDevice& device_;
  Notify notify_;
  std::shared_ptr<NcclSession> session_;
};

}  // namespace

Connect nccl_backend(const Endpoint& self, Store& store, CudaDevice& device, const Notify& notify) {
  return Connector(self, store, device, notify);
}

}  // namespace tlcoord::cuda
