// What a survivor needs of its communicators and its device.
#include <unistd.h>
#include <thread>

#include "tests/support/catch.h"
#include "tests/support/ranks.h"

namespace tlcoord::test {
namespace {

constexpr int64_t kLargeElements = 2 << 20;

// Whether it ended with a PeerError.
bool transfer_until_error(Communicator& group, Device& device, const Tensor& tensor,
                          const std::function<void()>& after_first) {
  try {
    for (bool is_first = true;; is_first = false) {
      group.exchange({{group.rank() == 1, 1 - group.rank(), tensor}}, device.communication_stream());
      device.compute_stream().wait_for(device.communication_stream());
      device.compute_stream().synchronize();
      if (is_first) after_first();
    }
  } catch (const PeerError&) {
    return true;
  }
}

}  // namespace

TEST_CASE("an abort ends a transfer at any point, and the device goes on with new communicators",
          "[communicator]") {
  constexpr int kRounds = 6;
  const std::vector<Json> results = on_ranks(
      2,
      [](const TestRank& self) {
        Buffers buffers(self.device);
        const Tensor kept = buffers.make<float>({7}, 1);
        const Tensor large = buffers.make(std::vector<float>(kLargeElements), 1);
        Json sums;
        for (int round = 0; round < kRounds; ++round) {
          const std::stop_source abort;
          const Connect connect = self.reconnect(abort.get_token());
          std::unique_ptr<Communicator> group = connect(fmt::format("pair {}", round), {0, 1}, nullptr);
          const Tensor sum = buffers.make<float>({static_cast<float>(round + self.rank)}, 1);
          group->all_reduce(sum, Reduction::kSum, self.device.compute_stream());
          sums.push_back(buffers.read(sum)[0]);
          self.store.barrier(fmt::format("summed {}", round), self.rank, 2);
          // In odd rounds the peer stays alive and never sends. The delay only varies where the abort lands.
          const std::jthread aborter([&] {
            std::this_thread::sleep_for(Milliseconds(3 + round));
            abort.request_stop();
          });
          if (self.rank == 0 || round % 2 == 0) transfer_until_error(*group, self.device, large, [] {});
          self.store.barrier(fmt::format("aborted {}", round), self.rank, 2);
          abort.request_stop();
          self.device.drain();
          group.reset();
          self.device.drain();
        }
        return Json{sums, buffers.read(kept)[0]};
      },
      std::chrono::hours(1));
  for (const Json& result : results) CHECK(result.dump() == "[[1.0,3.0,5.0,7.0,9.0,11.0],7.0]");
}

TEST_CASE("a peer's death in the middle of a large message is noticed without a timeout", "[communicator]") {
  const int delay_ms = GENERATE(1, 2, 5);
  const auto body = [&](const TestRank& self) -> Json {
    const auto group = self.connect("pair", {0, 1}, nullptr);
    Buffers buffers(self.device);
    const Tensor large = buffers.make(std::vector<float>(4 * kLargeElements), 1);
    return transfer_until_error(*group, self.device, large, [&] {
      if (self.rank == 0) return;
      self.store.exchange({{"result/1", "null"}}, {}, {});
      std::thread([delay_ms] {
        std::this_thread::sleep_for(Milliseconds(delay_ms));
        _exit(0);
      }).detach();
    });
  };
  CHECK(on_ranks(2, body, std::chrono::hours(1))[0] == true);
}

}  // namespace tlcoord::test
