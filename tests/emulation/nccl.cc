// NCCL's non-blocking communicators, between processes. As in the real one, a call is first only in progress,
// and a collective whose peer has gone stays on its stream until it is aborted. TL_EMULATED_NCCL_VERSION,
// TL_EMULATED_RDMA_DEVICE (a file to open) and TL_EMULATED_SMALL_SHM describe the machine.
//
// An abort is as harsh as NCCL's manual allows. Unfinished calls fill their outputs with garbage, and the
// work behind them runs on. The abort waits for the GPU, frees the handle, and tells no peer. A process must
// then abort all its communicators before it makes another. When a group of three or more loses a member, the
// collectives of its odd ranks end with garbage and no error, as if a neighbour had aborted first.

#include <fcntl.h>
#include <nccl.h>

#include <array>
#include <cstring>
#include <memory>
#include <optional>
#include <set>

#include <algorithm>
#include <span>
#include "common/base/dtype.h"
#include "common/base/hash.h"
#include "tests/emulation/gpu.h"
#include "tests/emulation/wires.h"

using namespace tlcoord::emulation;

namespace {

constexpr std::byte kGarbage{0x47};  // about 50,000 as a float or in bf16, which no check for NaN catches

// One send, receive or collective.
struct Call {
  std::string label;
  std::span<std::byte> output;
  const void* input = nullptr;
  size_t bytes = 0;  // that each giver gives
  std::vector<int> to;
  std::vector<int> from;
  std::function<void(std::map<int, std::string>& by_rank)> finish;
};

struct Group {
  Group(const std::string& id, int own_rank, int members, const std::string& gpu)
      : name(id), rank(own_rank), size(members), wires(id, rank, size, gpu) {}

  std::vector<int> others() const {
    std::vector<int> ranks;
    for (int peer = 0; peer < size; ++peer) {
      if (peer != rank) ranks.push_back(peer);
    }
    return ranks;
  }

  void run(const std::vector<Call>& calls) {
    std::vector<Parcel> parcels;
    const auto own = [](const Call& call) {
      return call.input != nullptr ? std::string(static_cast<const char*>(call.input), call.bytes) : "";
    };
    for (const Call& call : calls) {
      for (const int peer : call.to) parcels.push_back({true, peer, call.label, own(call)});
      for (const int peer : call.from)
        parcels.push_back({false, peer, call.label, std::string(call.bytes, 0)});
    }
    if (is_fed_garbage || !wires.carry(parcels, is_aborted)) {
      const bool is_collective =
          calls[0].to.size() > 1 && calls[0].from.size() > 1 && !calls[0].output.empty();
      is_fed_garbage = is_collective && rank % 2 == 1;
      has_lost_peer = !is_fed_garbage;

      return;
    }
    auto parcel = parcels.begin();
    for (const Call& call : calls) {
      std::map<int, std::string> by_rank = {{rank, own(call)}};
      parcel += std::ssize(call.to);
      for (const int peer : call.from) by_rank[peer] = std::move(parcel++->bytes);
      if (call.finish) call.finish(by_rank);
    }
  }

  std::string name;
  int rank;
  int size;
  Wires wires;
  std::atomic<bool> is_aborted = false;
  std::atomic<bool> has_lost_peer = false;
  bool is_fed_garbage = false;
  std::atomic<int> unfinished = 0;  // calls on a stream
};

struct Split {
  std::array<int, 2> color_and_key;
  ncclComm_t* result;
  int polls = 0;
  ncclComm_t child = nullptr;
};

}  // namespace

struct ncclComm {
  std::shared_ptr<Group> group;
  bool is_connected = false;
  std::vector<Call> calls;  // not yet on their stream
  cudaStream_t stream = nullptr;
  int polls_left = 0;
  std::optional<Split> split;
  int splits = 0;
};

namespace {

std::atomic<int> threads_inside = 0;
int ids_made = 0;
int group_depth = 0;
bool group_has_calls = false;
std::set<cudaStream_t> streams_used;
std::set<ncclComm_t> handles;
std::vector<std::shared_ptr<Group>> aborted_groups;  // their wires stay open until the process starts anew
bool group_has_aborts = false;

struct Inside {
  Inside() { require(threads_inside++ == 0, "one thread at a time may call NCCL"); }
  explicit Inside(ncclComm_t comm) : Inside() {
    require(handles.contains(comm), "an abort frees the handle");
  }
  ~Inside() { --threads_inside; }
};

std::string variable(const char* name) { return std::getenv(name) != nullptr ? std::getenv(name) : ""; }

size_t width_of(ncclDataType_t type) {
  return std::map<int, size_t>{{ncclUint8, 1}, {ncclBfloat16, 2}, {ncclFloat32, 4}, {ncclFloat64, 8}}.at(
      type);
}

// Rounds after each rank's term, as a ring does.
template <typename T>
void reduce_as(const std::map<int, std::string>& by_rank, size_t first, size_t count, ncclRedOp_t op,
               void* out) {
  for (size_t i = 0; i < count; ++i) {
    T result{};
    for (const auto& [rank, bytes] : by_rank) {
      double term = reinterpret_cast<const T*>(bytes.data())[first + i];
      if (op == ncclAvg) term = T(term / static_cast<double>(by_rank.size()));
      if (rank > 0 && (op == ncclSum || op == ncclAvg)) term += result;
      if (rank > 0 && op == ncclProd) term *= result;
      if (rank > 0 && op == ncclMax) term = std::max<double>(term, result);
      if (rank > 0 && op == ncclMin) term = std::min<double>(term, result);
      result = T(term);
    }
    static_cast<T*>(out)[i] = result;
  }
}

auto reducing(size_t first, size_t count, ncclDataType_t type, ncclRedOp_t op, void* out) {
  require(type != ncclUint8, "only floating-point reductions are emulated");
  const auto reduce = type == ncclBfloat16 ? reduce_as<tlcoord::BFloat16>
                                           : (type == ncclFloat32 ? reduce_as<float> : reduce_as<double>);
  return [=](std::map<int, std::string>& by_rank) { reduce(by_rank, first, count, op, out); };
}

// `part` is the smaller buffer, if they differ.
void check_buffers(const void* whole, size_t whole_bytes, const void* part, size_t part_bytes,
                   int part_index) {
  require_on_device(whole, whole_bytes);
  require_on_device(part, part_bytes);
  require(!overlap(whole, whole_bytes, part, part_bytes) ||
              part == static_cast<const char*>(whole) + part_index * part_bytes,
          "buffers that overlap must be at NCCL's in-place offset");
}

std::span<std::byte> bytes_at(void* data, size_t bytes) { return {static_cast<std::byte*>(data), bytes}; }

// A kernel of a communicator that is not aborted yet may be what the others are stuck behind.
void finish_aborts() {
  for (ncclComm_t other : handles)
    require(other->group->unfinished == 0,
            "communicators with calls on the GPU must be aborted in one group");
  finish_all_streams();
}

void begin_anew() {
  if (aborted_groups.empty()) return;
  require(handles.empty(), "after one abort, all communicators must be aborted before a new one is made");
  aborted_groups.clear();
  ids_made = 0;
}

ncclResult_t add(ncclComm_t comm, cudaStream_t stream, Call call) {
  const Inside inside(comm);
  require(comm->is_connected && !comm->split && (comm->calls.empty() || group_depth > 0),
          "a call must wait until the last is no longer in progress");
  streams_used.insert(stream);
  require(streams_used.size() == 1 || variable("NCCL_LAUNCH_ORDER_IMPLICIT") == "1",
          "communicators on several streams need NCCL_LAUNCH_ORDER_IMPLICIT");
  comm->calls.push_back(std::move(call));
  comm->stream = stream;
  comm->polls_left = 2;
  reserve(stream, true);
  group_has_calls = group_depth > 0;
  return group_depth > 0 ? ncclSuccess : ncclInProgress;
}

std::string label(const char* name, size_t count, ncclDataType_t type, int op_or_root = 0) {
  return fmt::format("{} of {} of type {} with {};", name, count, int{type}, op_or_root);
}

ncclComm_t make_communicator(const std::string& id, int rank, int size) {
  return *handles
              .insert(new ncclComm{
                  std::make_shared<Group>(id, rank, size, variable("NCCL_HOSTID") + current_gpu())})
              .first;
}

// Null for a member without a color.
ncclComm_t agree_on_split(ncclComm& parent) {
  const std::array<int, 2> own = parent.split->color_and_key;
  int rank = 0;
  int size = 0;
  const auto count = [&](std::map<int, std::string>& by_rank) {
    for (const auto& [member, bytes] : by_rank) {
      std::array<int, 2> other{};
      std::memcpy(other.data(), bytes.data(), sizeof other);
      size += other[0] == own[0] ? 1 : 0;
      rank +=
          other[0] == own[0] && std::pair(other[1], member) < std::pair(own[1], parent.group->rank) ? 1 : 0;
    }
  };
  parent.group->run(
      {{"split;", {}, own.data(), sizeof own, parent.group->others(), parent.group->others(), count}});
  const std::string id = fmt::format("{}/{}/{}", parent.group->name, ++parent.splits, own[0]);
  if (own[0] == NCCL_SPLIT_NOCOLOR || size == 0) return nullptr;
  return make_communicator(tlcoord::to_hex(tlcoord::checksum(id)), rank, size);
}

// As in the real one, the parent reports success a little before the new handle appears.
ncclResult_t advance_split(ncclComm& parent) {
  Split& split = *parent.split;
  if (++split.polls == 1) return ncclInProgress;
  if (split.polls == 2) split.child = agree_on_split(parent);
  if (split.polls == 3 || split.child == nullptr) {
    *split.result = split.child;
    parent.split.reset();
  }
  return ncclSuccess;
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  const std::string chosen = variable("TL_EMULATED_NCCL_VERSION");
  *version = chosen.empty() ? NCCL_VERSION(2, 28, 9) : std::stoi(chosen);
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclSystemError ? "unhandled system error" : "remote process exited";
}
const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  require(variable("NCCL_COMM_ID").empty(), "NCCL_COMM_ID overrides every id");
  begin_anew();
  require(++ids_made == 1,
          "a rank starts one communicator and splits it, since each rendezvous takes seconds");
  *uniqueId = {};
  tlcoord::random_hex(1).copy(uniqueId->internal + 100, 16);  // after zero bytes, which a C string would lose
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  const Inside inside;
  require(config->blocking == 0, "only a non-blocking communicator can be aborted safely");
  begin_anew();
  require(rank >= 0 && rank < nranks && commId.internal[100] != 0,
          "a communicator needs a rank and a whole id");
  if (const std::string device = variable("TL_EMULATED_RDMA_DEVICE"); !device.empty())
    require(open(device.c_str(), O_RDONLY | O_CLOEXEC) >= 0, "the RDMA device exists");
  *comm = make_communicator(commId.internal + 100, rank, nranks);
  return ncclInProgress;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm, ncclConfig_t* config) {
  const Inside inside(comm);
  require(config->blocking == 0, "only a non-blocking communicator can be aborted safely");
  require(comm->is_connected && !comm->split && comm->calls.empty() && comm->group->unfinished == 0,
          "a communicator may be split only with nothing outstanding");
  *newcomm = nullptr;
  comm->split = Split{{color, key}, newcomm};
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  const Inside inside(comm);
  if (!comm->is_connected) comm->is_connected = comm->group->wires.connect();
  if (!comm->calls.empty() && --comm->polls_left == 0) {
    reserve(comm->stream, false);
    ++comm->group->unfinished;
    enqueue(comm->stream, [group = comm->group, calls = std::exchange(comm->calls, {})] {
      group->run(calls);
      if (group->has_lost_peer) group->is_aborted.wait(false);
      if (group->has_lost_peer || group->is_fed_garbage) {
        for (const Call& call : calls) std::ranges::fill(call.output, kGarbage);
      }

      --group->unfinished;
    });
  }
  *asyncError = comm->is_connected && comm->calls.empty() ? ncclSuccess : ncclInProgress;
  if (comm->split) *asyncError = advance_split(*comm);
  if (!variable("TL_EMULATED_SMALL_SHM").empty()) *asyncError = ncclSystemError;
  if (comm->group->has_lost_peer) *asyncError = ncclRemoteError;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const Inside inside(comm);
  comm->group->is_aborted = true;
  comm->group->is_aborted.notify_all();
  if (!comm->calls.empty()) reserve(comm->stream, false);
  aborted_groups.push_back(comm->group);
  if (comm->split && comm->split->child != nullptr) {  // the caller has not been given it yet
    handles.erase(comm->split->child);
    delete comm->split->child;
  }
  handles.erase(comm);
  delete comm;
  group_has_aborts = group_depth > 0;
  if (group_depth == 0) finish_aborts();
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const Inside inside(comm);
  require(!comm->group->has_lost_peer && aborted_groups.empty(), "after a failure, ncclCommDestroy can hang");
  finish_all_streams();
  handles.erase(comm);
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  require(group_depth > 0, "a group must have begun");
  if (group_depth == 1 && std::exchange(group_has_aborts, false)) finish_aborts();
  return --group_depth == 0 && std::exchange(group_has_calls, false) ? ncclInProgress : ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * width_of(datatype);
  check_buffers(sendbuff, bytes, recvbuff, bytes, 0);
  return add(comm, stream,
             {label("all-reduce", count, datatype, op), bytes_at(recvbuff, bytes), sendbuff, bytes,
              comm->group->others(), comm->group->others(), reducing(0, count, datatype, op, recvbuff)});
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  const Group& group = *comm->group;
  const size_t bytes = recvcount * width_of(datatype);
  check_buffers(sendbuff, group.size * bytes, recvbuff, bytes, group.rank);
  return add(comm, stream,
             {label("reduce-scatter", recvcount, datatype, op), bytes_at(recvbuff, bytes), sendbuff,
              group.size * bytes, group.others(), group.others(),
              reducing(group.rank * recvcount, recvcount, datatype, op, recvbuff)});
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream) {
  const Group& group = *comm->group;
  const size_t bytes = sendcount * width_of(datatype);
  check_buffers(recvbuff, group.size * bytes, sendbuff, bytes, group.rank);
  const auto finish = [=](auto& by_rank) {
    for (const auto& [rank, shard] : by_rank) shard.copy(static_cast<char*>(recvbuff) + rank * bytes, bytes);
  };
  return add(comm, stream,
             {label("all-gather", sendcount, datatype), bytes_at(recvbuff, group.size * bytes), sendbuff,
              bytes, group.others(), group.others(), finish});
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * width_of(datatype);
  check_buffers(sendbuff, bytes, recvbuff, bytes, 0);
  const auto finish = [=](auto& by_rank) { by_rank.at(root).copy(static_cast<char*>(recvbuff), bytes); };
  return add(comm, stream,
             {label("broadcast", count, datatype, root), bytes_at(recvbuff, bytes), sendbuff, bytes,
              comm->group->others(), comm->group->others(), finish});
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  require_on_device(sendbuff, count * width_of(datatype));
  return add(comm, stream,
             {label("message", count, datatype), {}, sendbuff, count * width_of(datatype), {peer}});
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  const size_t bytes = count * width_of(datatype);
  require_on_device(recvbuff, bytes);
  const auto finish = [=](auto& by_rank) { by_rank.at(peer).copy(static_cast<char*>(recvbuff), bytes); };
  return add(
      comm, stream,
      {label("message", count, datatype), bytes_at(recvbuff, bytes), nullptr, bytes, {}, {peer}, finish});
}
