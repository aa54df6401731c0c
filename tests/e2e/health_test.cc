// Health checks, against the doubles of bad_hardware.cc and broken networks.

#include "tests/support/network.h"
#include "tests/support/scripts.h"

namespace tlcoord::test {
namespace {

// The first letter of each node's state.
std::string states(const TestCluster& cluster) {
  std::string letters;
  for (const Json& node : cluster.query({"nodes"})) letters += text_of(node["state"])[0];
  return letters;
}

}  // namespace

TEST_CASE("check names the node that flips one bit or is slow, and no other, and it returns when it passes") {
  TestCluster cluster;
  for (const char* name : {"a", "b", "c"}) cluster.start_bad_worker(name, 1);
  const auto [trouble, finding] =
      GENERATE(std::pair("flipping", "b: set aside: the CPU corrupts data silently"),
               std::pair("slow", "b: set aside: the CPU is slow"));
  const fs::path flag = cluster.write(fmt::format("b/{}", trouble), "");
  // Alone, so that the coordinator must find others to compare it with.
  const Result result = cluster.call({"check", "b"});
  CHECK(result.code == 1);
  CHECK_THAT(result.out, has(finding));
  CHECK_THAT(cluster.call({"check"}).out, has(finding) && !has("a: ") && !has("c: "));
  cluster.start_coordinator();
  eventually("the workers", [&] {
    return cluster.call({"check", "a", "b", "c"}).out.find("not connected") == std::string::npos;
  });
  CHECK(states(cluster) == "rdr");

  fs::remove(flag);
  const Result healed = cluster.call({"check", "--json"});
  INFO(healed.out);
  CHECK((healed.code == 0 && Json::parse(healed.out)[1]["ok"] == true));
  CHECK(states(cluster) == "rrr");
}

TEST_CASE("check names a broken link, and blames neither of its ends") {
  if (!PrivateNetwork::enter()) return skip("this system allows no network namespaces");
  const PrivateNetwork network(3);
  TestCluster cluster({}, {}, fmt::format("{}:0", PrivateNetwork::kBridgeAddress));
  for (int host = 0; host < 3; ++host)
    network.on_host(host, [&] { cluster.start_worker(std::to_string(host), 1); });
  CHECK(cluster.call({"check"}).code == 0);
  for (const int host : {0, 2}) PrivateNetwork::isolate(host);
  const Result result = cluster.call({"check"});
  CHECK(result.code == 1);
  CHECK_THAT(result.out, has("the link from 0 to 2 is broken") && !has("from 1") && !has("to 1"));
  CHECK(states(cluster) == "rrr");
}

TEST_CASE("after a failure the site's script decides about the node, and holds up no restart") {
  TestCluster cluster;
  const fs::path script = cluster.write(
      "check.sh", "#!/bin/sh\nuntil test -e verdict; do sleep 0.02; done; cat verdict; test ! -s verdict\n");
  fs::permissions(script, fs::perms::owner_all);
  cluster.start_worker("a", 1, {"--check-script", script}, {{"IS_BROKEN", "1"}});
  cluster.start_worker("b", 1);
  const ScriptJob job("test -z $IS_BROKEN || exit 1; " + kIdle);
  const std::string id = cluster.submit(job, {"fault_tolerance.max_restarts=1"});
  CHECK(cluster.running(id, 1)["ranks"][0]["node"] == "b");
  CHECK(cluster.query({"nodes"})[0]["is_being_checked"] == true);

  const bool is_faulty = GENERATE(false, true);
  write_file_atomically(cluster / "a/verdict", is_faulty ? "the fan is dead\n" : "");
  eventually("the verdict", [&] { return cluster.query({"nodes"})[0]["is_being_checked"] == false; });
  CHECK(states(cluster) == (is_faulty ? "dr" : "rr"));
  if (is_faulty) CHECK_THAT(cluster.status(id)["notices"].dump(), has("exited with code 1: the fan is dead"));
}

}  // namespace tlcoord::test
