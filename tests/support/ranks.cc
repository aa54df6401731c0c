#include "tests/support/ranks.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <set>
#include <thread>

#include "common/base/hash.h"
#include "tests/support/catch.h"
#include "tests/support/scratch.h"

namespace tlcoord::test {
namespace {

// A file for each key.
class FolderStore final : public Store {
 public:
  KeyValues exchange(const KeyValues& puts, const std::vector<std::string>& wants,
                     std::optional<Milliseconds> /*timeout*/) override {
    for (const auto& [key, value] : puts) write_file_atomically(path_of(key), value);
    KeyValues found;
    for (const std::string& key : wants) {
      while (!path_exists(path_of(key))) std::this_thread::sleep_for(Milliseconds(1));
      found[key] = contents(path_of(key));
    }
    return found;
  }

  fs::path path_of(const std::string& key) const { return folder_ / to_hex(checksum(key)); }

 private:
  Scratch folder_;
};

BackendOptions with_transport(BackendOptions options) {
  if (std::getenv("TL_TEST_BACKEND") == nullptr) options.shares_memory_with = {0, INT32_MAX};
  return options;
}

Backend open_backend(const BackendOptions& given) {
  const char* chosen = std::getenv("TL_TEST_BACKEND");
  const BackendOptions options = with_transport(given);
  Backend backend = is_testing_gpu() ? open_cuda_backend(options) : open_cpu_backend(options);
  if (chosen != nullptr && std::string_view(chosen) != "gloo")
    use_plug_in(chosen, options, is_testing_gpu(), backend);
  return backend;
}

[[noreturn]] void be_rank(const BackendOptions& options, const std::function<Json(const TestRank&)>& body) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (const int crash : {SIGABRT, SIGSEGV}) std::signal(crash, SIG_DFL);  // not the parent's reporter
  const int rank = options.self.rank;
  setenv("NCCL_HOSTID", fmt::format("rank-{}", rank).c_str(), 1);  // ranks of one host may not share a GPU
  try {
    const Backend backend = open_backend(options);
    const auto reconnect = [&](std::stop_token abort) {
      BackendOptions later = with_transport(options);
      later.self.abort = std::move(abort);
      return backend.reconnect(later);
    };
    const Json result = body({rank, *backend.device, backend.connect, options.store, reconnect});
    options.store.exchange({{fmt::format("result/{}", rank), result.dump()}}, {}, std::nullopt);
    _exit(0);
  } catch (const std::exception& error) {
    fmt::print(stderr, "rank {}: {}\n", rank, error.what());
    _exit(1);
  }
}

}  // namespace

bool is_testing_gpu() {
  const char* device = std::getenv("TL_TEST_DEVICE");
  return device != nullptr && std::string_view(device) == "cuda";
}

std::unique_ptr<Device> open_device(std::function<void(const std::string&)> notify) {
  FolderStore unused;
  return open_backend({{0, "here", "127.0.0.1"}, unused, 3, 0, std::move(notify)}).device;
}

std::vector<Json> on_ranks(int size, const std::function<Json(const TestRank&)>& body, Milliseconds timeout,
                           Algorithm algorithm) {
  FolderStore store;
  std::set<pid_t> children;
  for (int rank = 0; rank < size; ++rank) {
    const pid_t child = fork();
    REQUIRE_FALSE(child < 0);
    if (child == 0)
      be_rank({{rank, "here", "127.0.0.1", timeout, algorithm}, store, 1, 0, [](const std::string&) {}},
              body);
    children.insert(child);
  }
  bool all_succeeded = true;
  while (!children.empty()) {
    int status = 0;
    children.erase(wait(&status));
    all_succeeded &= status == 0;
    for (const pid_t child : children) kill(child, all_succeeded ? 0 : SIGKILL);
  }
  REQUIRE(all_succeeded);
  std::vector<Json> results;
  for (int rank = 0; rank < size; ++rank)
    results.push_back(json_in(store.path_of(fmt::format("result/{}", rank))));
  return results;
}

std::string Buffers::checksum_of(const Tensor& tensor) const {
  std::string bytes(tensor.bytes(), 0);
  device_.download(tensor, bytes.data());
  return to_hex(checksum(bytes));
}

}  // namespace tlcoord::test
