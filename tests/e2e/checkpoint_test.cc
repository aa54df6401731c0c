#include <fcntl.h>
#include <sys/resource.h>

#include <set>
#include <thread>

#include "common/base/text.h"
#include "tests/support/catch.h"
#include "tests/support/programs.h"

namespace tlcoord::test {

TEST_CASE("a checkpoint loads under any layout, with Adam's moments") {
  const JobFolder job;
  job.run(layout(2, 1, 1, {"train.steps=3"}));
  CHECK_THAT(job.run(layout(1, 2, 2, {"train.steps=5"})).err, has("resuming from the checkpoint of step 3"));
  job.run(layout(1, 4, 3, {"train.steps=7"}));
  job.run();
  CHECK(job.lines().size() == 10);
  CHECK(job.lines().back()["generation"] == 4);
  check_same_curve(job.metrics(), golden_metrics("base"), 1e-5);
}

TEST_CASE("a resume in the second epoch under another dp takes the same samples") {
  const JobFolder unbroken;
  unbroken.run({"data.shuffle=true"});
  CHECK(unbroken.metrics()[0]["loss"].get<double>() != golden_metrics("base")[0]["loss"].get<double>());

  const JobFolder broken;  // 37 samples, 10 to a step
  broken.run(layout(3, 1, 1, {"data.shuffle=true", "train.steps=5"}));
  broken.run(layout(2, 1, 1, {"data.shuffle=true"}));
  check_same_curve(broken.metrics(), unbroken.metrics(), 1e-5);
}

TEST_CASE("a resume with tied embeddings and overlap is bit-identical") {
  const Words settings = layout(3, 2, 2, {"communication.bucket_size=4KiB"});
  const JobFolder unbroken;
  unbroken.run(settings);
  const JobFolder broken;
  broken.run(layout(3, 2, 2, {"communication.bucket_size=4KiB", "train.steps=4"}));
  broken.run(settings);
  check_same_curve(broken.metrics(), unbroken.metrics(), 0);
  CHECK((broken.weights() == unbroken.weights()));
}

TEST_CASE("an automatic micro-batch size is kept across a resume") {
  const JobFolder unbroken;
  unbroken.run({"train.micro_batch_size=2"});
  const JobFolder broken;
  broken.run({"train.micro_batch_size=2", "train.steps=4"});
  CHECK_THAT(broken.run().err, has("keeping the checkpoint's micro-batches of 2"));
  check_same_curve(broken.metrics(), unbroken.metrics(), 0);
}

TEST_CASE("checkpoints come by steps or by time, and are pruned") {
  const JobFolder job;
  job.run({"fault_tolerance={checkpoint_every: 3, keep_checkpoints: 2}"});
  CHECK(job.checkpoints() == Words{"step-00000009-gen-1", "step-00000010-gen-1"});

  const JobFolder timed;
  timed.run(
      layout(2, 1, 1, {"train.steps=100", "fault_tolerance={checkpoint_every: 2ms, keep_checkpoints: 4}"}));
  CHECK(timed.checkpoints().size() == 4);
}

TEST_CASE("a damaged checkpoint is skipped with a warning") {
  const JobFolder job;
  job.run(layout(1, 1, 2, {"train.steps=6", "fault_tolerance.checkpoint_every=3"}));
  const fs::path newest = job.checkpoint("step-00000006-gen-1");
  const fs::path shard = newest / "rank-00001.safetensors";
  SECTION("a truncated shard") { fs::resize_file(shard, fs::file_size(shard) / 2); }
  SECTION("a flipped bit, which only one rank reads") {
    flip_bit(shard, static_cast<int64_t>(fs::file_size(shard)) - 9);
  }
  SECTION("a missing shard") { fs::remove(shard); }
  SECTION("an empty manifest") { fs::resize_file(newest / "manifest.json", 0); }

  const Result result = job.run(layout(1, 1, 2, {"fault_tolerance.keep_checkpoints=2"}));
  CHECK_THAT(result.err, has("warning: skipping the damaged checkpoint of step 6") &&
                             has("resuming from the checkpoint of step 3"));
  check_same_curve(job.metrics(), golden_metrics("base"), 1e-5);
  CHECK(job.checkpoints() == Words{"step-00000003-gen-1", "step-00000010-gen-2"});
}

TEST_CASE("if every checkpoint is damaged the job stops and does not start afresh") {
  const JobFolder job;
  job.run({"train.steps=4", "fault_tolerance.checkpoint_every=2"});
  for (const std::string& name : job.checkpoints())
    flip_bit(job.checkpoint(name) / "rank-00000.safetensors", 100'000);
  const Result result = job.try_run();
  CHECK(result.code == 1);
  CHECK_THAT(result.err, has("every checkpoint in") && !has("attempt 0 failed"));
  CHECK(job.lines().size() == 4);
  CHECK(job.checkpoints().size() == 2);
}

TEST_CASE("a kill during a save leaves the checkpoint before it") {
  TestCluster cluster;
  cluster.start_worker("a", 2);
  const JobFolder job;
  const std::string id = cluster.submit(
      job,
      layout(2, 1, 1,
             {kEndless, "fault_tolerance={checkpoint_every: 1, keep_checkpoints: 1, snapshot_every: never}",
              "fault_tolerance.warm_restart=false"}));
  const pid_t leader = cluster.running(id)["ranks"][0]["pid"];
  Words seen;
  eventually("a save in progress", [&] {
    suspend(leader);
    seen = job.checkpoints();
    const bool is_saving =
        seen.size() == 2 && !seen[0].ends_with(".partial") && seen[1].ends_with(".partial");
    kill(leader, is_saving ? SIGKILL : SIGCONT);
    return is_saving;
  });
  CHECK(cluster.running(id, 1)["notices"].back() ==
        fmt::format("resuming from the checkpoint of step {}", std::stoi(seen[0].substr(5))));
  CHECK(!path_exists(job.checkpoint(seen[1])));
}

TEST_CASE("saves that fall due faster than the disk commits them take the room of one more checkpoint") {
  const std::string every = GENERATE("1", "1ms");
  CAPTURE(every);
  TestCluster cluster;
  cluster.start_bad_worker("a", 2);
  cluster.write("a/slow-folders", "");
  const JobFolder job;
  const std::string id = cluster.submit(
      job,
      layout(2, 1, 1, {kEndless, "fault_tolerance={keep_checkpoints: 1, checkpoint_every: " + every + "}"}));
  const pid_t leader = cluster.running(id)["ranks"][0]["pid"];
  std::set<int> ever_seen;
  eventually("ten saves", [&] {
    suspend(leader);
    std::set<int> steps;
    for (const std::string& name : job.checkpoints()) steps.insert(std::stoi(name.substr(5)));
    kill(leader, SIGCONT);
    REQUIRE(steps.size() <= 2);
    ever_seen.merge(steps);
    return ever_seen.size() >= 10;
  });
}

TEST_CASE("saving goes on after the folder of checkpoints was out of reach") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const JobFolder job;
  const std::string id = cluster.submit(job, {kEndless, "fault_tolerance.checkpoint_every=100"});
  const pid_t rank = cluster.running(id)["ranks"][0]["pid"];
  const fs::path folder = job.output() / "checkpoints";
  suspend(rank);
  fs::remove_all(folder);
  fs::create_symlink("checkpoints", folder);
  kill(rank, SIGCONT);
  eventually("a warning", [&] {
    return cluster.status(id)["notices"].dump().find("were not removed") != std::string::npos;
  });
  fs::remove(folder);
  require_more_steps(job);
  cluster.call({"cancel", id});
  CHECK_THAT(cluster.finish(id)["reason"].dump(), has("saved at step"));
}

TEST_CASE("a request to stop harms nothing, whichever kernel it finds running") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const JobFolder job;
  const Words settings = {kEndless, "data.validation=null", "train.global_batch_size=256"};
  const std::string id = cluster.submit(job, settings);
  const pid_t rank = cluster.running(id)["ranks"][0]["pid"];
  require_more_steps(job);
  while (kill(rank, SIGTERM) == 0) std::this_thread::sleep_for(std::chrono::microseconds(10));
  CHECK_THAT(cluster.running(id, 1)["failures"].dump(), has("saved and stopped"));
}

TEST_CASE("training goes on while the disk holds up a checkpoint, which still has its own step's state") {
  TestCluster cluster;
  cluster.start_bad_worker("a", 2);
  const JobFolder job;
  const std::string id = cluster.submit(
      job, layout(2, 1, 1, {kEndless, "fault_tolerance={checkpoint_every: 200ms, keep_checkpoints: 1000}"}));
  cluster.running(id);
  cluster.write("a/stuck-disk", "");
  // Long enough for a save to fall due, and to be stuck.
  const double since = job.lines().empty() ? 0 : job.lines().back()["time"].get<double>();
  eventually("a second of steps", [&] {
    return !job.lines().empty() &&
           job.lines().back()["time"] > std::max(since, job.lines()[0]["time"].get<double>()) + 1;
  });
  require_more_steps(job);
  const int64_t stuck_until = job.last_step();
  fs::remove(cluster / "a/stuck-disk");
  cluster.call({"cancel", id});
  cluster.finish(id);

  Words names = job.checkpoints();
  std::erase_if(names, [&](const std::string& name) { return std::stoi(name.substr(5)) >= stuck_until; });
  REQUIRE(!names.empty());
  REQUIRE(tlcoord({"export", job.checkpoint(names.back()), job / "held-up"}).code == 0);
  const JobFolder straight;
  straight.run(layout(2, 1, 1, {fmt::format("train.steps={}", std::stoi(names.back().substr(5)))}));
  CHECK((contents(job / "held-up/model.safetensors") == straight.weights()));
}

TEST_CASE("a checkpoint is whole though the disk refuses direct writes, or cuts them short") {
  TestCluster cluster;
  cluster.start_bad_worker("a", 1);
  cluster.write(GENERATE("a/no-direct-writes", "a/short-direct-writes"), "");
  const JobFolder job;
  cluster.finish(cluster.submit(job, {"train.steps=3", "fault_tolerance.checkpoint_every=2"}));
  const Descriptor direct(open((job / "direct").c_str(), O_CREAT | O_WRONLY | O_DIRECT, 0600));
  CHECK(fs::exists(cluster / "a/met") == direct.is_open());

  REQUIRE(tlcoord({"export", job.checkpoint(job.checkpoints().at(0)), job / "second"}).code == 0);
  const JobFolder straight;
  straight.run({"train.steps=2"});
  CHECK((contents(job / "second/model.safetensors") == straight.weights()));
}

TEST_CASE("a full disk costs no checkpoint, and saving goes on once there is room") {
  TestCluster cluster;
  cluster.start_worker("a", 2);
  const JobFolder job;
  const std::string id = cluster.submit(
      job, layout(2, 1, 1, {kEndless, "fault_tolerance={checkpoint_every: 20, keep_checkpoints: 1}"}));
  const pid_t rank = cluster.running(id)["ranks"][GENERATE(0, 1)]["pid"];  // rank 0 also writes the metrics
  const auto limit_files = [&](rlim_t bytes) {
    const rlimit limit{bytes, RLIM_INFINITY};
    REQUIRE(prlimit(rank, RLIMIT_FSIZE, &limit, nullptr) == 0);
  };
  const auto committed = [&] {
    Words names = job.checkpoints();
    std::erase_if(names, [](const std::string& name) { return name.ends_with(".partial"); });
    return names;
  };
  eventually("a checkpoint", [&] { return !committed().empty(); });
  limit_files(2000);
  eventually("a failed save",
             [&] { return cluster.status(id)["notices"].dump().find("was not saved") != std::string::npos; });
  const Words last_good = committed();
  REQUIRE(last_good.size() == 1);

  SECTION("room again") {
    limit_files(RLIM_INFINITY);
    eventually("a new checkpoint", [&] { return committed() > last_good; });
    CHECK(cluster.status(id)["attempt"] == 0);
    const std::vector<Json> lines = job.lines();
    CHECK(lines.back()["step"] == lines.size());
  }
  SECTION("no room for the ranks to the end, so the save step takes over") {
    cluster.call({"cancel", id});
    CHECK_THAT(cluster.finish(id)["reason"].get<std::string>(), has("saved at step"));
    CHECK(job.checkpoints().back() >= last_good.back());
    CHECK(tlcoord({"export", job.output(), job / "exported"}).code == 0);
  }
}

TEST_CASE("a resume with another model, data, seed, length or batch is refused by name") {
  const JobFolder job;
  job.run({"train.steps=2"});
  const fs::path other_weights = job.copy(golden("tied"), "other");
  flip_bit(other_weights / "model.safetensors", 50'000);
  const std::vector<std::pair<std::string, std::string>> changes = {
      {"train.seed=1", "train.seed 0, not 1"},
      {"data.sequence_length=8", "data.sequence_length 12, not 8"},
      {"train.global_batch_size=5", "train.global_batch_size 10, not 5"},
      {"data.shuffle=true", "data.shuffle false, not true"},
      {"data.train=" + job.copy(golden("validation.uint16"), "other.uint16").string(), "other data"},
      {"model.path=" + golden("untied").string(), "n_layer 5, not 2"},
      {"model.path=other", "another model to start from"},
      {"train.steps=1", "past train.steps"}};
  for (const auto& [change, message] : changes) {
    const Result result = job.try_run({change});
    CHECK(result.code == 1);
    CHECK_THAT(result.err, has(message) && !has("attempt 0 failed"));
  }
  CHECK_THAT(job.run({"train.steps=2"}).err, has("already holds all 2 steps"));
  CHECK(job.lines().size() == 2);
}

TEST_CASE("Ctrl-C saves and stops, and a folder that a live job is using is refused") {
  const JobFolder job;
  Process first("tlcoord", job.command("run", layout(1, 1, 2, {kEndless}), {"--workers", "2"}));
  eventually("some steps", [&] { return job.last_step() >= 3; });
  const Result second = job.try_run({kEndless});
  CHECK(second.code == 1);
  CHECK_THAT(second.err, has("is in use by job-1"));

  first.signal(SIGTERM);  // one request may arrive as two signals
  first.signal(SIGINT);
  const Result stopped = first.wait();
  const int64_t step = job.last_step();
  CHECK(stopped.code == 1);
  CHECK_THAT(stopped.err, has(fmt::format("saved at step {}", step)));
  File(job.output() / "metrics.jsonl", O_WRONLY | O_APPEND)
      .write(R"({"step": 9)");  // as a power cut would leave it
  job.run({fmt::format("train.steps={}", step + 2)});
  CHECK(std::ssize(job.lines()) == step + 2);
}

TEST_CASE("an output that is another folder on each node is refused before step 1") {
  TestCluster cluster;
  cluster.start_worker("east", 1);
  cluster.start_worker("west", 1);
  const JobFolder job;
  const Json status = cluster.finish(cluster.submit(job, layout(2, 1, 1, {"output=/proc/self/cwd/out"})));
  CHECK(status["state"] == "failed");
  CHECK(status["restarts"] == 0);
  CHECK_THAT(status["reason"].get<std::string>(), has("on west is not the same folder as on east"));
  CHECK(!path_exists(cluster / "east/out/metrics.jsonl"));
}

TEST_CASE("tlcoord export writes the same model, and never over anything") {
  const JobFolder job;
  job.run(layout(1, 2, 2));
  REQUIRE(tlcoord({"export", job.checkpoint(job.checkpoints().back()), job / "new/model"}).code == 0);
  CHECK((contents(job / "new/model/model.safetensors") == job.weights()));
  const Result again = tlcoord({"export", job.output(), job / "new"});
  CHECK(again.code == 2);
  CHECK_THAT(again.err, has("already exists"));

  flip_bit(job.checkpoint(job.checkpoints().back()) / "rank-00002.safetensors", 20'000);
  CHECK_THAT(tlcoord({"export", job.output(), job / "damaged"}).err,
             has("rank-00002.safetensors: the checksum"));
  CHECK(!path_exists(job / "damaged"));

  fs::remove_all(job.output());
  job.run({"train.steps=11"});
  job.run({"train.steps=12"});
  fs::remove(job.checkpoint("step-00000012-gen-2") / "config.json");
  const Result older = tlcoord({"export", job.output(), job / "older"});
  CHECK_THAT(older.err, has("warning: skipping a damaged checkpoint"));
  CHECK_THAT(older.out, has("step-00000011"));
}

TEST_CASE("a job's export destroys nothing of the user's") {
  const JobFolder job;
  const fs::path notes = job.write("out/model/notes/README.md", "mine");
  job.run({"train.steps=1"});
  const std::string first = job.weights();
  job.run({"train.steps=2"});
  CHECK((job.weights() != first));
  CHECK(contents(notes) == "mine");

  fs::create_symlink("out/model", job / "link");
  CHECK_THAT(job.try_run({"model.path=link"}).err, has("would overwrite model.path"));
  make_folders(job / "theirs");
  job.copy(golden("tied"), "theirs/model");
  CHECK_THAT(job.try_run({"output=theirs"}).err, has("which tlcoord did not write"));
}

TEST_CASE("a validation that the last step lacks is made up for on a resume") {
  const JobFolder job;
  job.run(layout(1, 1, 2, {"data.validation=null"}));
  for (int resume = 0; resume < 2; ++resume) job.run(layout(2, 1, 1));
  CHECK(job.lines().size() == 11);
  check_same_curve(job.metrics(), golden_metrics("base"), 1e-5);
}

TEST_CASE("a checkpoint that leads straight to NaN does not replace the last good one") {
  const JobFolder job;
  job.run({"train.steps=4"});
  CHECK(job.try_run(
               {"train.optimizer={lr: 1e30}", "fault_tolerance={checkpoint_every: 1, keep_checkpoints: 1}"})
            .code == 1);
  CHECK(job.checkpoints() == Words{"step-00000004-gen-1", "step-00000005-gen-2.diverged"});
}

}  // namespace tlcoord::test
