// What every Communicator must do.

#include <unistd.h>

#include <numeric>

#include "common/plan/planner.h"
#include "proto/job/communication.proto.h"
#include "tests/support/catch.h"
#include "tests/support/jobs.h"
#include "tests/support/ranks.h"
#include "worker/engine/collectives/checks.h"
#include "worker/engine/runtime/groups.h"

namespace tlcoord::test {
namespace {

std::vector<int> everyone(int size) {
  std::vector<int> members(size);
  std::iota(members.begin(), members.end(), 0);
  return members;
}

// The collectives whose check fails.
std::vector<std::string> faults_of(Device& device, Communicator& group, DType dtype, int64_t shard) {
  const DeviceMemory memory = device.allocate(2 * shard * group.size() * size_of(dtype));
  const Tensor both{memory.get(), dtype, 2, shard * group.size()};
  CollectiveBench bench(device, group, both.row_range({0, 1}), both.row_range({1, 2}));
  std::vector<std::string> faults;
  for (const Collective collective : kCollectives) {
    if (!bench.check(collective).empty()) faults.emplace_back(name_of(collective));
  }
  if (!bench.check_barrier().empty()) faults.emplace_back("barrier");
  return faults;
}

float term(int rank, int64_t i) { return 1.0F / static_cast<float>(1 + rank + i % 11); }

// The same sum on both streams, with work before and after it that only the waits put in order.
Json sum_twice(const TestRank& self, Communicator& group, int count) {
  Buffers buffers(self.device);
  std::vector<float> values(count);
  for (int i = 0; i < count; ++i) values[i] = term(self.rank, i);
  const Tensor inline_sum = buffers.make(values, 1);
  const Tensor overlapped_sum = buffers.make(values, 1);
  group.all_reduce(inline_sum, Reduction::kSum, self.device.compute_stream());
  self.device.communication_stream().wait_for(self.device.compute_stream());
  group.all_reduce(overlapped_sum, Reduction::kSum, self.device.communication_stream());
  self.device.compute_stream().wait_for(self.device.communication_stream());
  return {buffers.checksum_of(inline_sum), buffers.checksum_of(overlapped_sum),
          buffers.read(inline_sum).back()};
}

// The dp group of a job with these settings, whose ranks are on `nodes`, a letter each.
std::vector<Json> try_group(const std::string& nodes, std::vector<std::string> settings) {
  settings.insert(settings.end(), {fmt::format("parallel.dp={}", nodes.size()),
                                   is_testing_gpu() ? "resources.device=cuda" : "resources.device=cpu"});
  const v1::Plan plan = plan_job(small_job(settings));
  const auto body = [&](const TestRank& self) {
    std::map<std::string, const Communicator*> parts;
    const Connect connect = [&](const std::string& name, const std::vector<int>& members,
                                Communicator* parent) {
      std::unique_ptr<Communicator> part = self.connect(name, members, parent);
      parts[name] = part.get();
      return part;
    };
    Groups groups(plan, self.rank, nodes.substr(self.rank, 1), self.device, connect);
    Json result = {
        {"sums", {sum_twice(self, groups[Axis::kDp], 5), sum_twice(self, groups[Axis::kDp], 30'001)}}};
    for (const auto& [name, part] : parts)
      result["traffic"][name] = {part->traffic().operations, part->traffic().bytes};
    result["faults"] = faults_of(self.device, groups[Axis::kDp], DType::kFloat32, 301);
    return result;
  };
  std::vector<Json> results = on_ranks(plan.dp(), body, std::chrono::minutes(2),
                                       static_cast<Algorithm>(plan.communication().algorithm()));
  for (const Json& result : results) {
    CHECK(result["faults"].dump() == "[]");
    CHECK(result["sums"].dump() == results[0]["sums"].dump());
  }
  return results;
}

}  // namespace

TEST_CASE("every collective gives what it should, and sums have the same bits on every member and stream",
          "[communicator]") {
  const int size = GENERATE(1, 2, 3, 5);
  const std::vector<int> counts = {1, 7, 700'001};
  const std::vector<Json> results = on_ranks(size, [&](const TestRank& self) {
    const auto group = self.connect("all", everyone(size), nullptr);
    Json result;
    for (const int count : counts) result["sums"].push_back(sum_twice(self, *group, count));
    result["faults"] = {faults_of(self.device, *group, DType::kFloat32, 1),
                        faults_of(self.device, *group, DType::kBFloat16, 1001)};
    return result;
  });
  for (const Json& result : results) CHECK(result.dump() == results[0].dump());
  CHECK(results[0]["faults"].dump() == "[[],[]]");
  for (size_t i = 0; i < counts.size(); ++i) {
    const Json& sums = results[0]["sums"][i];
    double expected = 0;
    for (int rank = 0; rank < size; ++rank) expected += term(rank, counts[i] - 1);
    CHECK(sums[0].get<std::string>() == sums[1].get<std::string>());
    CHECK_THAT(sums[2].get<double>(), near(expected, 1e-6));
  }
}

TEST_CASE("every algorithm is right, on even and uneven nodes", "[communicator]") {
  for (const std::string algorithm : {"ring", "tree"})
    try_group("aaa", {"communication.algorithm=" + algorithm});
  constexpr int64_t kSummedBytes = 2 * 4 * (5 + 30'001);
  const std::vector<Json> even = try_group("abab", {"communication.algorithm=hierarchical"});
  CHECK(even[3]["traffic"]["dp"][1].get<int64_t>() == 0);
  CHECK_THAT(even[3]["traffic"]["dp (across nodes)"][1].get<double>(), near(kSummedBytes / 2.0, 1e-3));
  const std::vector<Json> uneven = try_group("aab", {"communication.algorithm=hierarchical"});
  CHECK(uneven[0]["traffic"]["dp (across nodes)"][1].get<int64_t>() == kSummedBytes);
  CHECK(uneven[1]["traffic"]["dp (across nodes)"][1].get<int64_t>() == 0);
}

TEST_CASE("no call is larger than max_chunk_size", "[communicator]") {
  CHECK(try_group("aa", {"communication.max_chunk_size=1KiB"})[0]["traffic"]["dp"][0].get<int>() ==
        2 * (1 + 118));
}

TEST_CASE("on CPUs the adaptive algorithm follows the topology, and its bits do not") {
  const Json flat = try_group("aaaaaa", {})[0];
  const Json by_levels = try_group("aabbcc", {})[0];
  CHECK(by_levels["traffic"]["dp (across nodes)"][1].get<int>() > 0);
  for (const Json& other :
       {by_levels, try_group("aaabbb", {})[0], try_group("aaaaaa", {"communication.algorithm=tree"})[0]})
    CHECK(other["sums"].dump() == flat["sums"].dump());
  CHECK(try_group("aaaaaa", {"communication.algorithm=ring"})[0]["sums"].dump() != flat["sums"].dump());
}

TEST_CASE("the checks of collectives fail on a group that moves nothing") {
  struct Mute : Alone {
    int size() const override { return 2; }
  } group;
  // Its rank 0 is no root, so it has nothing to get from a gather.
  CHECK(faults_of(*open_device({}), group, DType::kFloat32, 3) ==
        std::vector<std::string>{"all-reduce", "reduce-scatter", "all-gather", "broadcast", "scatter",
                                 "all-to-all", "send/receive", "barrier"});
}

TEST_CASE("all-gather and exchange move data by rank within a group, and are counted", "[communicator]") {
  const std::vector<int> members = {0, 2, 3};
  const std::vector<Json> results = on_ranks(4, [&](const TestRank& self) -> Json {
    if (self.rank == 1) return {};
    const auto group = self.connect("some", members, nullptr);
    Buffers buffers(self.device);
    const Tensor all = buffers.make(std::vector<int32_t>(5, self.rank), 5);
    group->all_gather(all.first_rows(3), self.device.compute_stream());
    // Every member sends first, which only completes because the messages start together.
    const int next = (group->rank() + 1) % 3;
    const int previous = (group->rank() + 2) % 3;
    group->exchange({{true, next, buffers.make<int32_t>({10 * self.rank}, 1)},
                     {true, next, buffers.make<int32_t>({100 * self.rank}, 1)},
                     {false, previous, all.row_range({3, 4})},
                     {false, previous, all.row_range({4, 5})}},
                    self.device.compute_stream());
    const std::vector<int32_t> seen = buffers.read<int32_t>(all);
    const Traffic traffic = group->traffic();
    return {seen, traffic.operations, traffic.bytes,
            traffic.seconds > 0 && self.device.compute_stream().blocked_seconds() > 0};
  });
  CHECK(results[0].dump() == "[[0,2,3,30,300],5,20,true]");
  CHECK(results[3].dump() == "[[0,2,3,20,200],5,20,true]");
}

TEST_CASE("an all-to-all takes any number of parts for a member, of any size", "[communicator]") {
  // Rank r has r parts for each other member, and part p of those has 1 + 70,000 p elements.
  const auto size_of_part = [](int part) { return 1 + 70'000 * part; };
  const auto mark = [](int from, int to, int part) { return 100 * from + 10 * to + part; };
  const std::vector<Json> results = on_ranks(3, [&](const TestRank& self) {
    const auto group = self.connect("all", everyone(3), nullptr);
    Buffers buffers(self.device);
    std::vector<MemberPart> outgoing;
    std::vector<MemberPart> incoming;
    for (int member = 0; member < 3; ++member) {
      for (int part = 0; part < self.rank; ++part)
        outgoing.push_back(
            {member,
             buffers.make(std::vector<int32_t>(size_of_part(part), mark(self.rank, member, part)), 1)});
      for (int part = 0; part < member; ++part)
        incoming.push_back({member, buffers.make(std::vector<int32_t>(size_of_part(part), -1), 1)});
    }
    group->all_to_all_v(outgoing, incoming, self.device.compute_stream());
    Json last_elements;
    for (const MemberPart& part : incoming)
      last_elements.push_back(buffers.read<int32_t>(part.tensor).back());
    return last_elements;
  });
  CHECK(Json(results).dump() == "[[100,200,201],[-1,210,211],[120,-1,-1]]");
}

TEST_CASE("a peer that leaves or stays silent is a PeerError, also from the communication stream",
          "[communicator]") {
  const bool stays = GENERATE(false, true);
  const auto body = [&](const TestRank& self) -> Json {
    // Starting has the same deadline, and takes a real GPU a second or two.
    self.store.barrier("opened", self.rank, 2);
    const auto group = self.connect("pair", {0, 1}, nullptr);
    Buffers buffers(self.device);
    const Tensor sum = buffers.make<double>({1}, 1);
    group->all_reduce(sum, Reduction::kSum, self.device.compute_stream());
    self.device.compute_stream().synchronize();
    self.store.barrier("connected", self.rank, 2);
    if (self.rank == 1) {
      self.store.exchange({{"result/1", "null"}},
                          stays ? std::vector<std::string>{"result/0"} : std::vector<std::string>(), {});
      _exit(0);
    }
    try {
      group->all_reduce(sum, Reduction::kSum, self.device.communication_stream());
      self.device.compute_stream().wait_for(self.device.communication_stream());
      return buffers.read<double>(sum);
    } catch (const PeerError& error) {
      return error.what();
    }
  };
  const Json outcome = on_ranks(2, body, Milliseconds(stays ? 5000 : 600'000))[0];
  CHECK_THAT(outcome.dump(),
             has("the pair group's all-reduce") && has(stays ? "communication.timeout" : "left"));
}

}  // namespace tlcoord::test
