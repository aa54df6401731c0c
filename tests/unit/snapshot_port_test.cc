#include <csignal>

#include "tests/support/catch.h"
#include "worker/channel/snapshot_client.h"
#include "worker/daemon/snapshot_server.h"

namespace tlcoord::test {
namespace {

constexpr int64_t kLimitBytes = 1 << 20;

class Port {
 public:
  Port() {
    std::signal(SIGPIPE, SIG_IGN);
    std::vector<v1::SnapshotLease> leases;
    for (const std::string job : {"job-1", "job-2"}) {
      leases.emplace_back().mutable_attempt()->set_job(job);
      leases.back().set_key("the key of " + job);
    }
    store.keep(leases);
    shard.mutable_attempt()->set_job("job-1");
    shard.set_step(7);
    content.write(std::string(600'000, 'x') + "the end");
    shard.set_bytes(content.size());
  }

  SnapshotClient connect(const std::string& job = "job-1",
                         const std::string& key = "the key of job-1") const {
    v1::SnapshotHolder holder;
    holder.set_node("b");
    holder.set_address(HostPort{"127.0.0.1", server.port()}.to_string());
    return {holder, job, key};
  }

  SnapshotStore store{kLimitBytes};
  SnapshotServer server{"127.0.0.1", store};
  v1::SnapshotShard shard;
  File content = File::in_memory("content");
};

template <typename Client>
std::string fetch(Client&& client, const v1::SnapshotShard& shard, Range part) {
  std::string bytes;
  client.fetch(shard, part, 4, [&](std::string_view block) { bytes += block; });
  return bytes;
}

}  // namespace

TEST_CASE_METHOD(Port, "the snapshot port opens to a job's key, and only for that job") {
  connect().store(shard, content);
  CHECK(fetch(connect(), shard, {600'000, 600'007}) == "the end");
  CHECK_THROWS_WITH(connect("job-1", "the key of job-2"), has("the worker on b"));
  CHECK_THROWS_WITH(connect("job-3", "anything"), has("the worker on b"));
  CHECK_THROWS_WITH(fetch(connect("job-2", "the key of job-2"), shard, {0, 1}), has("another job's"));
  CHECK_THROWS_WITH(connect("job-2", "the key of job-2").store(shard, content), has("another job's"));
}

TEST_CASE_METHOD(Port, "the snapshot port refuses stale attempts, missing bytes and too many") {
  SnapshotClient client = connect();
  client.store(shard, content);
  CHECK_THROWS_WITH(fetch(client, shard, {0, shard.bytes() + 1}), has("does not have step 7"));
  shard.set_slot(1);
  CHECK_THROWS_WITH(client.store(shard, content), has("--snapshot-memory is only"));
  shard.mutable_attempt()->set_number(1);
  CHECK_THROWS_WITH(client.store(shard, content), has("no snapshots for attempt 1"));
}

TEST_CASE_METHOD(Port, "callers without a key get few threads, and keep no job out") {
  const size_t before = list_folder("/proc/self/task").size();
  std::vector<TcpSocket> sockets;
  for (int count = 0; count < 100; ++count) {
    REQUIRE(sockets.emplace_back(HostPort{"127.0.0.1", server.port()}).try_connect());
    send(sockets.back().descriptor.get(), "\x16", 1, MSG_NOSIGNAL);
  }
  CHECK_THROWS_WITH(fetch(connect(), shard, {0, 1}), has("does not have step"));
  CHECK(list_folder("/proc/self/task").size() <= before + 64);
}

TEST_CASE_METHOD(Port, "a copy that breaks off leaves its slot empty") {
  connect().store(shard, content);
  REQUIRE(store.take_news()->size() == 1);
  v1::SnapshotShard next = shard;
  next.set_step(9);
  content.truncate(300'000);
  CHECK_THROWS(connect().store(next, content));
  CHECK(store.take_news()->empty());
  CHECK_THROWS(fetch(connect(), shard, {0, 1}));
  CHECK_THROWS(fetch(connect(), next, {0, 1}));
}

}  // namespace tlcoord::test
