#include "tests/support/event_files.h"
#include "tests/support/programs.h"
#include "tests/support/storage.h"

namespace tlcoord::test {
namespace {

void check_against_metrics(const JobFolder& job) {
  std::map<std::string, Curve> curves = curves_in(job.output());
  for (const auto& [key, tag] : std::map<std::string, std::string>{{"loss", "train/loss"},
                                                                   {"grad_norm", "train/grad_norm"},
                                                                   {"lr", "train/learning_rate"},
                                                                   {"epoch", "train/epoch"},
                                                                   {"validation_loss", "eval/loss"}}) {
    Curve expected;
    for (const Json& line : job.metrics()) {
      if (line.contains(key)) expected.emplace_back(line["step"], line[key]);
    }
    INFO(tag);
    CHECK(!expected.empty());
    CHECK(curves[tag] == expected);
  }
}

}  // namespace

TEST_CASE("TensorBoard's files agree with metrics.jsonl through a kill, and --fresh moves them aside") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const JobFolder job;
  job.write("out/tensorboard/events.out.tfevents.1700000000.host.1.0", "another program's");
  const std::string id = cluster.submit(
      job,
      {kEndless, "train.validate_every=2", "fault_tolerance={snapshot_every: never, checkpoint_every: 1h}"});
  const pid_t victim = cluster.running(id)["ranks"][0]["pid"];
  eventually("steps to lose", [&] { return job.last_step() > 4; });
  kill(victim, SIGKILL);
  eventually("steps done again", [&] {
    const Json last = job.lines().back();
    return last["attempt"] == 1 && last["step"] > 4;
  });
  cluster.call({"cancel", id});
  const int64_t reached = cluster.finish(id)["step"];
  job.run({fmt::format("train.steps={}", std::max(reached, std::ssize(job.lines())) + 1)});
  check_against_metrics(job);

  const auto before = curves_in(job.output());
  job.run({"train.steps=3"}, {"--fresh"});
  check_against_metrics(job);
  CHECK(curves_in(job.output() / "earlier-runs/1") == before);
  CHECK(list_folder(job.output() / "tensorboard").size() == 2);
}

TEST_CASE("monitoring.tensorboard turns the files off, and a full disk under them fails no job") {
  const JobFolder job;
  job.run({"train.steps=2", "monitoring.tensorboard=false"});
  CHECK(!fs::exists(job.output() / "tensorboard"));
  if (!enter_private_mounts()) return;
  make_folders(job.output() / "tensorboard");
  const SmallDisk disk(job.output() / "tensorboard", 1);
  job.write("out/tensorboard/notes.txt", "the user's");
  disk.fill();
  CHECK_THAT(job.run({"train.steps=4"}).err,
             has("TensorBoard's files will lag behind") && has("No space left"));
  fs::remove(job.output() / "tensorboard/ballast");
  job.run({"train.steps=4"});
  check_against_metrics(job);
}

}  // namespace tlcoord::test
