#include "worker/engine/comm/nccl/nccl_backend.h"

#include <algorithm>
#include <cstdlib>

#include "common/base/address.h"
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
  NcclCommunicator(std::shared_ptr<NcclSession> session, const std::string& name, const ncclUniqueId& id,
                   int rank, int size, Device& device)
      : session_(std::move(session)),
        rank_(rank),
        size_(size),
        token_(device.allocate(sizeof(float))),
        group_(session_->join(name, id, rank, size)) {}
  ~NcclCommunicator() override { session_->leave(group_); }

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

  // NCCL has none, but no member can end a sum before all have begun it.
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

// The first member makes the id, since the process that makes it also serves the rendezvous.
ncclUniqueId share_id(Store& store, const std::string& key, bool is_first, Milliseconds timeout) {
  ncclUniqueId id = is_first ? NcclSession::make_id() : ncclUniqueId();
  if (is_first) {
    store.exchange({{key, std::string(id.internal, sizeof(id.internal))}}, {}, timeout);
  } else {
    store.exchange({}, {key}, timeout).at(key).copy(id.internal, sizeof(id.internal));
  }
  return id;
}

}  // namespace

void configure_nccl(const Endpoint& self) {
  unsetenv("NCCL_COMM_ID");  // it would send every group to one address
  // Gradients are summed on one stream while another group works on the other. Only this makes that safe.
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 1);
  if (self.algorithm == Algorithm::kRing) setenv("NCCL_ALGO", "allreduce:ring", 1);
  if (self.algorithm == Algorithm::kTree) setenv("NCCL_ALGO", "allreduce:tree", 1);
  if (const std::string interface = interface_with(self.address); !interface.empty())
    setenv("NCCL_SOCKET_IFNAME", ("=" + interface).c_str(), 0);
}

Connect nccl_backend(const Endpoint& self, Store& store, CudaDevice& device) {
  return
      [self, &store, &device, session = std::shared_ptr<NcclSession>()](
          const std::string& name, const std::vector<int>& members) mutable -> std::unique_ptr<Communicator> {
        if (members.size() == 1) return std::make_unique<Alone>();
        if (!session) session = std::make_shared<NcclSession>(device.alarm(), self.timeout);
        const int rank = place_of(self.rank, members);
        const ncclUniqueId id =
            share_id(store, fmt::format("{}/{}", name, members.front()), rank == 0, self.timeout);
        return std::make_unique<NcclCommunicator>(session, name, id, rank, static_cast<int>(members.size()),
                                                  device);
      };
}

}  // namespace tlcoord::cuda
