#include "tests/support/catch.h"
#include "tests/support/programs.h"

namespace tlcoord::test {

TEST_CASE("task: collectives needs nothing else") {
  const Scratch folder;
  const Result result = tlcoord({"run", folder.write("job.yaml", "task: collectives")});
  CHECK(result.code == 0);
  CHECK_THAT(result.out, has("one rank sends nothing") && has("raise resources.world_size"));
}

TEST_CASE("task: collectives tries a training job's layout, and reports by size") {
  TestCluster cluster;
  for (const char* name : {"a", "b"}) cluster.start_worker(name, 3);
  const JobFolder job;
  const std::string id =
      cluster.submit(job, layout(3, 2, 1, {"task=collectives", "collectives.max_size=24KiB"}));
  const Json status = cluster.finish(id);
  CHECK(status["state"] == "succeeded");
  CHECK(status["stats"]["bytes_communicated"] > 0);
  CHECK_THAT(cluster.call({"status", id}).out,
             has("correct on 6 ranks") && has("Bus bandwidth") && has("reduce-scatter"));

  const Json results = json_in(job.output() / "collectives.json")["results"];
  REQUIRE(results.size() == 8 * 4 + 1);
  const Json& largest = results[8 * 3];
  CHECK((largest["collective"] == "all-reduce" && largest["bytes"] == 24 << 10));
  CHECK_THAT(largest["bus_bytes_per_second"].get<double>() * largest["seconds"].get<double>(),
             near((24 << 10) * 2.0 * 5 / 6, 1e-9));
}

}  // namespace tlcoord::test
