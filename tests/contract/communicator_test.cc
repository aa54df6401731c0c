// What every Communicator must do.

#include <latch>
#include <numeric>

#include "tests/support/catch.h"
#include "tests/support/ranks.h"

namespace tlcoord::test {
namespace {

std::vector<int> everyone(int size) {
  std::vector<int> members(size);
  std::iota(members.begin(), members.end(), 0);
  return members;
}

}  // namespace

TEST_CASE("all-reduce gives every member the same sum, on either stream") {
  const int size = GENERATE(1, 2, 3, 5);
  const int count = GENERATE(1, 7, 700'001);
  const auto term = [](int rank, int i) { return 1.0F / static_cast<float>(1 + rank + i % 11); };
  const auto sums = on_ranks(size, [&](int rank, Device& device, const Connect& connect) {
    const auto group = connect("all", everyone(size));
    Buffers buffers(device);
    std::vector<float> values(count);
    for (int i = 0; i < count; ++i) values[i] = term(rank, i);
    const Tensor inline_sum = buffers.make(values, 1);
    const Tensor overlapped_sum = buffers.make(values, 1);
    group->all_reduce(inline_sum, device.compute_stream());
    device.communication_stream().wait_for(device.compute_stream());
    group->all_reduce(overlapped_sum, device.communication_stream());
    device.compute_stream().wait_for(device.communication_stream());
    return std::pair(buffers.read(inline_sum), buffers.read(overlapped_sum));
  });
  for (const auto& [first, second] : sums) CHECK((first == sums[0].first && second == first));
  for (const int i : {0, count / 2, count - 1}) {
    double expected = 0;
    for (int rank = 0; rank < size; ++rank) expected += term(rank, i);
    CHECK_THAT(sums[0].first[i], near(expected, 1e-6));
  }
}

TEST_CASE("all-gather and exchange move data by rank within a group, and are counted") {
  const std::vector<int> members = {0, 2, 3};
  const auto results =
      on_ranks(4, [&](int rank, Device& device, const Connect& connect) -> std::vector<int32_t> {
        if (rank == 1) return {};
        const auto group = connect("some", members);
        Buffers buffers(device);
        const Tensor all = buffers.make(std::vector<int32_t>(5, rank), 5);
        group->all_gather(all.first_rows(3), device.compute_stream());
        // Every member sends first, which only completes because the messages start together.
        const int next = (group->rank() + 1) % 3;
        const int previous = (group->rank() + 2) % 3;
        group->exchange({{true, next, buffers.make<int32_t>({10 * rank}, 1)},
                         {true, next, buffers.make<int32_t>({100 * rank}, 1)},
                         {false, previous, all.row_range({3, 4})},
                         {false, previous, all.row_range({4, 5})}},
                        device.compute_stream());
        std::vector<int32_t> seen = buffers.read<int32_t>(all);
        seen.push_back(static_cast<int32_t>(group->traffic().operations));
        seen.push_back(static_cast<int32_t>(group->traffic().bytes));
        return seen;
      });
  CHECK(results[0] == std::vector{0, 2, 3, 30, 300, 5, 20});
  CHECK(results[3] == std::vector{0, 2, 3, 20, 200, 5, 20});
}

TEST_CASE("a peer that leaves or stays silent is a PeerError, also from the communication stream") {
  const bool stays = GENERATE(false, true);
  std::latch connected(2);
  std::latch failed(1);
  const auto caught = on_ranks(
      2,
      [&](int rank, Device& device, const Connect& connect) {
        const auto group = connect("pair", {0, 1});
        connected.arrive_and_wait();
        if (rank == 1) {
          if (stays) failed.wait();
          return false;
        }
        Buffers buffers(device);
        bool is_peer_error = false;
        try {
          group->all_reduce(buffers.make<double>({1}, 1), device.communication_stream());
          device.compute_stream().wait_for(device.communication_stream());
        } catch (const PeerError&) {
          is_peer_error = true;
        }
        failed.count_down();
        return is_peer_error;
      },
      Milliseconds(stays ? 100 : 600'000));
  CHECK(caught[0]);
}

}  // namespace tlcoord::test
