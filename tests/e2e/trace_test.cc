#include <set>

#include "tests/support/scripts.h"
#include "tests/support/traces.h"

namespace tlcoord::test {
namespace {

std::set<int64_t> steps_in(const JobFolder& job) {
  std::set<int64_t> steps;
  for (const auto& [key, slices] : tracks_of(job)) {
    for (const Json& slice : slices) steps.insert(slice["args"]["step"].get<int64_t>());
  }
  return steps;
}

// Without repeats in a row, since a pass is cut wherever it communicates.
std::string names_in(const std::vector<Json>& slices, int64_t step) {
  Words names;
  for (const Json& slice : slices) {
    if (slice["args"]["step"] == step && (names.empty() || slice["name"] != names.back()))
      names.push_back(slice["name"]);
  }
  return join(names, ", ");
}

}  // namespace

TEST_CASE("one trace has every rank's schedule and all of its communication, and changes no result") {
  TestCluster cluster;
  for (const char* name : {"a", "b"}) cluster.start_worker(name, 4);
  const Words settings = layout(2, 2, 2,
                                {"parallel.sequence_parallel=false", "train.steps=3",
                                 "train.global_batch_size=4", "train.micro_batch_size=1"});
  const JobFolder job;
  Words traced = settings;
  traced.emplace_back("monitoring.trace_steps=[2, 3]");
  const Json status = cluster.finish(cluster.submit(job, traced));
  CHECK_THAT(status["notices"].dump(), has("steps 2 to 3 are traced in"));
  CHECK(steps_in(job) == std::set<int64_t>{2, 3});
  CHECK(!path_exists(job.output() / ".trace-gen-1"));

  auto tracks = tracks_of(job);
  CHECK(tracks.size() == 8 * 4);
  CHECK(names_in(tracks[{0, "compute"}], 2) ==
        "forward 0, forward 1, backward 0, backward 1, gradient norm, update");
  CHECK(names_in(tracks[{7, "compute"}], 3) ==
        "forward 0, backward 0, forward 1, backward 1, gradient norm, update");
  CHECK_THAT(names_in(tracks[{7, "communication"}], 2),
             has("pp transfer, tp all-reduce") && has("world all-reduce"));
  CHECK(names_in(tracks[{7, "overlapped communication"}], 2) == "dp all-reduce");
  // On one clock: the second stage computes only once the first has.
  CHECK(tracks[{2, "compute"}][0]["ts"] > tracks[{0, "compute"}][0]["ts"]);
  int64_t bytes = 0;
  for (const auto& [key, slices] : tracks) {
    for (const Json& slice : slices) bytes += slice["args"].value("bytes", 0);
  }
  CHECK(bytes * 3 == status["stats"]["bytes_communicated"].get<int64_t>() * 2);
  check_as_if_undisturbed(job, settings);
}

TEST_CASE("a trace has the steps that were run, and one that cannot be had gets a notice") {
  const JobFolder job;
  CHECK_THAT(job.run({"train.steps=2", "monitoring.trace_steps=[3, 4]"}).err, has("lies past train.steps"));
  CHECK(!path_exists(job.output() / "trace.json"));
  job.run({"train.steps=4", "monitoring.trace_steps=[1, 9]"});
  CHECK(steps_in(job) == std::set<int64_t>{3, 4});
  CHECK_THAT(job.run({"train.steps=5", "monitoring.trace_steps=[1, 2]"}).err, has("are done already"));

  job.write("out/.trace-gen-4", "in the way");
  CHECK_THAT(job.run({"train.steps=6", "monitoring.trace_steps=[6, 6]"}).err, has("there is no trace"));
  CHECK(steps_in(job) == std::set<int64_t>{3, 4});
  CHECK_THAT(ScriptJob("true").run({"monitoring.trace_steps=[1, 2]"}).err, has("applies only to training"));
}

}  // namespace tlcoord::test
