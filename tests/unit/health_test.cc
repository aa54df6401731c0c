// When the coordinator's core has nodes checked, and what it concludes.

#include "tests/support/catch.h"
#include "tests/unit/transcript.h"

namespace tlcoord::test {
namespace {

// Nodes of two GPUs each.
class Checked : public Transcript {
 public:
  using Spoil = std::function<void(v1::CheckResult&)>;

  void begin(const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      nodes[name].set_runs_checks(true);
      join_with_gpus(name, 2);
    }
  }

  std::optional<v1::Errand> check_on(const std::string& node) {
    const v1::Assignment assignment = cluster.assignment_for(node);
    const auto found = std::ranges::find_if(assignment.errands(), &v1::Errand::has_check);
    return found != assignment.errands().end() ? std::optional(*found) : std::nullopt;
  }

  // Until no check is left. Returns how many there were.
  int answer_checks() {
    int count = 0;
    for (const auto& [name, info] : nodes) {
      const std::optional<v1::Errand> errand = check_on(name);
      if (!errand) continue;
      v1::WorkerReport news;
      *news.add_errands()->mutable_id() = errand->id();
      v1::CheckResult& result = *news.mutable_errands(0)->mutable_result()->mutable_check() =
          healthy(errand->check());
      if (troubles.contains(name)) troubles.at(name)(result);
      report(name, news);
      ++count;
    }
    cluster.tick(now, effects);
    return count == 0 ? 0 : count + answer_checks();
  }

  // Each finding, after its node's name.
  std::string check_all() {
    const std::vector<std::string> names = cluster.check({}, now, effects);
    answer_checks();
    REQUIRE(cluster.has_checked(names));
    std::string text;
    const v1::NodeList results = cluster.check_results(names);
    for (const v1::NodeStatus& node : results.nodes()) {
      for (const v1::Finding& finding : node.findings())
        text += fmt::format("{} {}: {}\n", node.info().name(), name_of(finding.kind()), finding.text());
    }
    return text;
  }

  // How many GPUs each node offers.
  std::string offered() const {
    std::string counts;
    const v1::NodeList list = cluster.nodes();
    for (const v1::NodeStatus& node : list.nodes()) counts += std::to_string(node.free_gpu_ids_size());
    return counts;
  }

  std::map<std::string, Spoil> troubles;

 private:
  static v1::CheckResult healthy(const v1::CheckOrders& orders) {
    v1::CheckResult result;
    for (const v1::CheckOrders::Gpu& gpu : orders.gpus()) {
      v1::DeviceCheck& device = *result.add_devices();
      device.set_gpu_id(gpu.id());
      device.set_flops(100);
      if (gpu.is_in_use()) device.set_why_skipped("in use");
    }
    for (const v1::SnapshotHolder& peer : orders.peers()) result.add_links()->set_peer(peer.node());
    return result;
  }
};

void flip(v1::CheckResult& result) { result.mutable_devices(1)->set_step_checksum(1); }
void slow_down(v1::CheckResult& result) { result.mutable_devices(0)->set_flops(30); }
void fail_script(v1::CheckResult& result) { result.set_fault("its script failed"); }

Checked::Spoil cut_links_to(const std::string& peers) {
  return [=](v1::CheckResult& result) {
    for (v1::LinkCheck& link : *result.mutable_links()) {
      if (peers.find(link.peer()) != std::string::npos) link.set_fault("no answer");
    }
  };
}

}  // namespace

TEST_CASE_METHOD(Checked, "a check sets aside only what the evidence points to") {
  begin({"a", "b", "c"});
  CHECK(check_all().empty());
  SECTION("a GPU that disagrees with the majority") {
    troubles["b"] = flip;
    CHECK(check_all() ==
          "b fault: GPU 1 corrupts data silently: its training step gives other bits than 5 of its model "
          "agree on\n");
    CHECK(offered() == "212");
  }
  SECTION("not where half disagree") {
    for (const char* name : {"a", "b", "c"}) troubles[name] = flip;
    CHECK_THAT(check_all(), has("no result has a majority") && !has("fault"));
    CHECK(offered() == "222");
  }
  SECTION("nor where the software differs") {
    troubles["b"] = [](v1::CheckResult& result) {
      flip(result);
      result.mutable_devices(1)->set_software(1);
    };
    CHECK(check_all().empty());
  }
  SECTION("a GPU that is slow twice") {
    troubles["c"] = slow_down;
    CHECK_THAT(check_all(), has("c fault: GPU 0 is slow"));
    CHECK(offered() == "221");
  }
  SECTION("not one that is slow once") {
    troubles["c"] = [is_first = true](v1::CheckResult& result) mutable {
      if (std::exchange(is_first, false)) slow_down(result);
    };
    CHECK(check_all().empty());
  }
  SECTION("a node that reaches no other") {
    troubles = {{"a", cut_links_to("c")}, {"b", cut_links_to("c")}, {"c", cut_links_to("ab")}};
    CHECK(check_all() == "c fault: its links to all 2 tested nodes are broken: no answer\n");
    CHECK(offered() == "220");
  }
  SECTION("neither end of one broken link") {
    troubles = {{"a", cut_links_to("b")}, {"b", cut_links_to("a")}};
    CHECK_THAT(check_all(), has("the link from a to b is broken") && !has("fault") && !has("c doubt"));
    CHECK(offered() == "222");
  }
}

TEST_CASE_METHOD(Checked, "what is set aside returns after three passes, or when an administrator says so") {
  begin({"a", "b"});
  troubles["a"] = fail_script;
  check_all();
  pass(31s);
  CHECK(answer_checks() == 1);
  REQUIRE(offered() == "02");
  troubles.clear();
  SECTION("by itself") {
    pass(61s);
    CHECK(answer_checks() == 3);
  }
  SECTION("by a check") { CHECK(check_all().empty()); }
  SECTION("by undrain") {
    v1::DrainRequest request;
    request.set_node("a");
    cluster.drain(request, now, effects);
  }
  CHECK(offered() == "22");
}

TEST_CASE_METHOD(Checked, "a restart goes elsewhere while the suspect node is checked") {
  begin({"a", "b"});
  const std::string job = submit_as("x", 2, {"fault_tolerance.max_restarts=1"});
  exit(job, 0, killed());
  exit(job, 1, killed(true));
  CHECK(placement(job) == "bb");
  const std::string next = submit_as("y", 2);
  CHECK(status(next).reason() == "waiting for the health check of a");
  SECTION("it passes") {
    answer_checks();
    CHECK(placement(next) == "aa");
  }
  SECTION("it fails") {
    troubles["a"] = fail_script;
    answer_checks();
    CHECK(state(next) == "queued");
    CHECK_THAT(status(job).notices(0), has("on a, set aside: its script failed"));
  }
  SECTION("the coordinator restarts") {
    cluster = Cluster({"cluster", 2, {}, {cluster.node("a")}}, {}, now);
    report("a", {});
    CHECK(check_on("a"));
  }
}

TEST_CASE_METHOD(Checked, "a restart with nowhere else to go waits for the check only if it keeps failing") {
  begin({"a"});
  const std::string job = submit_as("x", 1, {"fault_tolerance.max_restarts=5"});
  exit(job, 0, killed());
  CHECK(status(job).attempt() == 1);
  CHECK(check_on("a")->check().gpus(0).is_in_use());
  answer_checks();
  exit(job, 0, killed());
  pass(1s);
  CHECK(status(job).attempt() == 1);
  CHECK(!check_on("a")->check().gpus(0).is_in_use());
  answer_checks();
  CHECK(status(job).attempt() == 2);
}

TEST_CASE_METHOD(Checked, "a job leaves a node that fails its check, unless it cannot restart") {
  begin({"a"});
  const std::string moves = submit_as("x", 1, {"fault_tolerance.max_restarts=1"});
  const std::string stays = submit_as("x", 1);
  troubles["a"] = fail_script;
  check_all();
  CHECK((cluster.job(moves).is_stopping() && !cluster.job(stays).is_stopping()));
}

TEST_CASE_METHOD(Checked, "only a node whose worker is gone can be removed") {
  begin({"a", "b"});
  v1::NodesRequest request;
  request.add_nodes("a");
  CHECK_THROWS_WITH(cluster.remove_nodes(request, now, effects), has("would only join again"));
  pass(6s, "a");
  cluster.remove_nodes(request, now, effects);
  CHECK(offered() == "2");
}

}  // namespace tlcoord::test
