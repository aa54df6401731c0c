#include "worker/engine/runtime/groups.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>

#include "common/base/files.h"
#include "common/base/hash.h"
#include "common/plan/settings.h"
#include "common/plan/zero.h"
#include "common/spec/task.h"
#include "proto/job/communication.proto.h"
#include "worker/engine/comm/decorators.h"

namespace tlcoord {
namespace {

constexpr int64_t kSealBytes = sizeof(uint64_t);

std::vector<int> everyone(const v1::Plan& plan) {
  std::vector<int> ranks(Mesh::of(plan).size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

std::vector<int> embedding_holders(const v1::Plan& plan, int rank) {
  const std::vector<int> pipeline = Mesh::of(plan).group_of(rank, Axis::kPp);
  const bool is_an_end = rank == pipeline.front() || rank == pipeline.back();
  if (!has_tied_group(plan) || !is_an_end) return {rank};
  return {pipeline.front(), pipeline.back()};
}

// The two groups of a DataGroup.
std::vector<int> dp_members(const v1::Plan& plan, int rank, WeightKind kind) {
  return shards_optimizer(plan) ? zero_group_of(plan, rank, kind) : same_shard_as(plan, rank, kind);
}
std::vector<int> hsdp_members(const v1::Plan& plan, int rank, WeightKind kind) {
  return shards_optimizer(plan) ? same_shard_as(plan, rank, kind) : std::vector{rank};
}

std::vector<int> members_along(Axis axis, const v1::Plan& plan, int rank) {
  return axis == Axis::kDp ? dp_members(plan, rank, WeightKind::kDense) : Mesh::of(plan).group_of(rank, axis);
}

std::vector<int> kv_head_holders(const v1::Plan& plan, int rank) {
  const int copies = kv_head_copies(plan);
  if (copies == 1 || mode_of(plan) != Mode::kTraining) return {rank};
  const std::vector<int> tp = Mesh::of(plan).group_of(rank, Axis::kTp);
  const auto first = tp.begin() + place_of(rank, tp) / copies * copies;
  return {first, first + copies};
}

}  // namespace

// Connects groups as the plan's settings ask.
class Groups::Joiner {
 public:
  Joiner(const v1::Plan& plan, int rank, const std::string& node, Device& device, const Connect& connect)
      : settings_(plan.communication()),
        rank_(rank),
        connect_(connect),
        world_(connect("world", everyone(plan), nullptr)),
        parent_(world_.get()) {
    // NCCL adapts to the topology by itself.
    const bool adapts =
        settings_.algorithm() == v1::ALGORITHM_ADAPTIVE && !is_on_gpus(plan) && data_ranks(plan) >= 4;
    if (!adapts && settings_.algorithm() != v1::ALGORITHM_HIERARCHICAL) return;
    nodes_.assign(world_->size(), checksum(node));
    const DeviceMemory memory = device.allocate(std::ssize(nodes_) * size_of(DType::kFloat64));
    const Tensor all{memory.get(), DType::kFloat64, 1, std::ssize(nodes_)};
    device.upload(nodes_.data(), all);
    world_->all_gather(all, device.compute_stream());
    device.download(all, nodes_.data());
  }

  // The world comes first. `is_anywhere`: some rank's group of this name has more than one member.
  std::unique_ptr<Communicator> join(const std::string& name, const std::vector<int>& members,
                                     bool is_anywhere, Timeline& timeline) {
    std::unique_ptr<Communicator> group =
        world_ ? std::move(world_) : connect_(name, members, is_anywhere ? parent_ : nullptr);
    if (members.size() == 1) return group;
    if (!nodes_.empty()) group = with_levels(std::move(group), name, members);
    if (settings_.max_chunk_bytes() > 0) group = in_chunks(std::move(group), settings_.max_chunk_bytes());
    return recorded(std::move(group), name, timeline);
  }

 private:
  std::unique_ptr<Communicator> with_levels(std::unique_ptr<Communicator> group, const std::string& name,
                                            const std::vector<int>& members) const {
    std::map<uint64_t, std::vector<int>> by_node;
    for (const int member : members) by_node[nodes_[member]].push_back(member);
    const std::vector<int>& within = by_node.at(nodes_[rank_]);
    const auto place = static_cast<size_t>(place_of(rank_, within));
    std::vector<int> across;
    bool is_even = true;
    for (const auto& [node, there] : by_node) {
      if (place < there.size()) across.push_back(there[place]);
      is_even &= there.size() == within.size();
    }
    std::sort(across.begin(), across.end());

    // Unasked, it is used only where it pairs up a sum's terms as the flat group does.
    const bool is_asked = settings_.algorithm() == v1::ALGORITHM_HIERARCHICAL;
    if (by_node.size() == 1 || by_node.size() == members.size() ||
        (!is_asked && (name != "dp" || !is_even || !std::has_single_bit(within.size()))))
      return group;
    Levels levels{connect_(name + " (within a node)", within, group.get()),
                  connect_(name + " (across nodes)", across, group.get()), is_even};
    return by_levels(std::move(group), std::move(levels), is_asked ? 0 : kSmallBytes);
  }

  const v1::Communication& settings_;
  int rank_;
  const Connect& connect_;
  std::unique_ptr<Communicator> world_;
  Communicator* parent_;         // the world, without its wrappers
  std::vector<uint64_t> nodes_;  // a checksum of each rank's, if it matters
};

Groups::Groups(const v1::Plan& plan, int rank, const std::string& node, Device& device,
               const Connect& connect, std::stop_token abort_token)
    : at(Mesh::of(plan).coordinate_of(rank)),
      abort(std::move(abort_token)),
      timeline(device),
      device_(device) {
  Joiner joiner(plan, rank, node, device, connect);
  world_ = joiner.join("world", everyone(plan), true, timeline);
  const auto join = [&](const char* name, const std::vector<int>& members) {
    return joiner.join(name, members, members.size() > 1, timeline);
  };
  for (const Axis axis : kAxes) along_[axis] = join(name_of(axis), members_along(axis, plan, rank));
  hsdp_ = join("hsdp", hsdp_members(plan, rank, WeightKind::kDense));
  ep_ = join("ep", Mesh::of(plan).expert_group_of(rank));
  const bool reduces_experts = expert_ranks(plan) > 1 && task_of(plan.task()).trains;
  expert_dp_ =
      join("expert dp", reduces_experts ? dp_members(plan, rank, WeightKind::kExpert) : std::vector{rank});
  expert_hsdp_ = join("expert hsdp",
                      reduces_experts ? hsdp_members(plan, rank, WeightKind::kExpert) : std::vector{rank});
  kv_copies_ = join("KV head", kv_head_holders(plan, rank));
  tied_ = joiner.join("tied", embedding_holders(plan, rank), has_tied_group(plan), timeline);
  staging_ = device.allocate(world_->size() * (kSealBytes + kMaxGatherBytes));
}

std::vector<std::pair<const char*, const Communicator*>> Groups::all_by_name() const {
  std::vector<std::pair<const char*, const Communicator*>> all = {
      {"hsdp", hsdp_.get()}, {"expert hsdp", expert_hsdp_.get()}, {"expert dp", expert_dp_.get()}};
  for (const Axis axis : kAxes) all.emplace_back(name_of(axis), along_[axis].get());
  all.emplace_back("ep", ep_.get());
  all.emplace_back("KV head", kv_copies_.get());
  all.emplace_back("tied", tied_.get());
  all.emplace_back("world", world_.get());
  return all;
}

Traffic Groups::traffic() const {
  Traffic sum;
  for (const auto& [name, group] : all_by_name()) {
    const Traffic part = group->traffic();
    sum = {sum.operations + part.operations, sum.bytes + part.bytes, sum.seconds + part.seconds};
  }
  return sum;
}

// A gradient reduction can be in flight while the rank waits in another group. The groups for that come
// first, so the other group then names the wait.
Groups::Whereabouts Groups::whereabouts() const {
  Whereabouts whole;
  for (const auto& [name, group] : all_by_name()) {
    const Position part = group->position();
    whole.collectives_begun += part.begun;
    if (part.inside != nullptr) whole.waiting_in = fmt::format("the {} group's {}", name, part.inside);
  }
  return whole;
}

bool Groups::all_agree(bool yes) {
  const std::vector<int> votes = gather<int>(yes ? 1 : 0);
  return std::count(votes.begin(), votes.end(), 0) == 0;
}

// A kernel that NCCL has aborted passes stale data on, so a peer's collective can end with garbage and no
// error. Each rank's part therefore has a seal that is new in each gather, and which a rank that has aborted
// never sends.
void Groups::gather_bytes(const void* mine, int64_t bytes, void* all) {
  const uint64_t seal = checksum(std::to_string(++gathers_));
  const Tensor shards{staging_.get(), DType::kByte, world_->size(), kSealBytes + bytes};
  std::string parts(bytes_of(&seal, 1));
  parts.append(static_cast<const char*>(mine), bytes);
  device_.upload(parts.data(), shards.row_range({world_->rank(), world_->rank() + 1}));
  world_->all_gather(shards, device_.compute_stream());
  parts.resize(shards.bytes());
  device_.download(shards, parts.data());
  for (int rank = 0; rank < world_->size(); ++rank) {
    const std::string_view part = std::string_view(parts).substr(rank * shards.cols, shards.cols);
    if (!part.starts_with(bytes_of(&seal, 1)))
      throw PeerError("a peer left or aborted during the world group's all-gather");
    part.copy(static_cast<char*>(all) + rank * bytes, bytes, kSealBytes);
  }
}

}  // namespace tlcoord
