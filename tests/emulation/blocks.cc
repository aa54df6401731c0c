// Runs a kernel's threads as fibers. A warp runs as far ahead of the others as barriers let it, and the order
// of warps alternates between blocks, so a missing barrier gives a wrong result.

#include <array>
#include <boost/context/fiber.hpp>
#include <span>

#include "tests/emulation/kernel_language.h"

namespace tlcoord::emulation {
namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kMostThreads = 1024;

enum class State { kReady, kAtShuffle, kAtBarrier, kDone };

struct Thread {
  boost::context::fiber itself;
  boost::context::fiber scheduler;
  State state = State::kDone;
  uint64_t bits = 0;
  int lane_mask = 0;
};

// Never destroyed, since their fibers never end.
auto& threads = *new std::array<Thread, kMostThreads>;
const std::function<void()>* running_kernel = nullptr;

void stop_at(State state) {
  Thread& thread = threads[threadIdx.x];
  thread.state = state;
  thread.scheduler = std::move(thread.scheduler).resume();
}

void resume(Thread& thread) {
  threadIdx = {static_cast<unsigned>(&thread - threads.data()), 0, 0};
  if (!thread.itself) {
    thread.itself =
        boost::context::fiber([&thread](boost::context::fiber&& scheduler) -> boost::context::fiber {
          thread.scheduler = std::move(scheduler);
          while (true) {
            (*running_kernel)();
            stop_at(State::kDone);
          }
        });
  }
  thread.itself = std::move(thread.itself).resume();
}

unsigned count_in(std::span<const Thread> some, State state) {
  return std::count_if(some.begin(), some.end(), [&](const Thread& thread) { return thread.state == state; });
}

void run_warp(std::span<Thread> warp) {
  while (true) {
    for (Thread& thread : warp) resume(thread);
    const unsigned shuffling = count_in(warp, State::kAtShuffle);
    if (shuffling == 0) return;
    require(shuffling == kWarp, "every lane must take part in a shuffle");
    std::array<uint64_t, kWarp> given{};
    for (unsigned lane = 0; lane < kWarp; ++lane) given[lane] = warp[lane].bits;
    for (unsigned lane = 0; lane < kWarp; ++lane) warp[lane].bits = given.at(lane ^ warp[lane].lane_mask);
  }
}

void run_block() {
  const std::span<Thread> block(threads.data(), blockDim.x);
  const unsigned warps = blockDim.x / kWarp;
  while (true) {
    for (unsigned turn = 0; turn < warps; ++turn)
      run_warp(block.subspan(((blockIdx.x + blockIdx.y) % 2 == 0 ? turn : warps - 1 - turn) * kWarp, kWarp));
    const unsigned waiting = count_in(block, State::kAtBarrier);
    if (waiting == 0) return;
    require(waiting == block.size(), "every thread of a block must reach a barrier");
  }
}

}  // namespace

uint64_t shuffle(uint64_t bits, int lane_mask) {
  Thread& thread = threads[threadIdx.x];
  thread.bits = bits;
  thread.lane_mask = lane_mask;
  stop_at(State::kAtShuffle);
  return thread.bits;
}

void wait_for_block() { stop_at(State::kAtBarrier); }

void run_grid(const cudaLaunchConfig_t& config, std::function<void()> kernel) {
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  require(grid.x >= 1 && grid.x <= INT32_MAX && grid.y >= 1 && grid.y <= 65535, "a grid has limits");
  require(block.x >= 1 && block.x <= kMostThreads, "a block has 1 to 1024 threads");
  require(block.x % kWarp == 0 && block.y * block.z * grid.z == 1, "only rows of whole warps are emulated");
  enqueue(config.stream, [grid, block, kernel = std::move(kernel)] {
    running_kernel = &kernel;
    gridDim = grid;
    blockDim = block;
    for (int64_t index = int64_t{grid.x} * grid.y - 1; index >= 0; --index) {
      blockIdx = {static_cast<unsigned>(index % grid.x), static_cast<unsigned>(index / grid.x), 0};
      run_block();
    }
  });
}

}  // namespace tlcoord::emulation
