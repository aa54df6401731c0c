// Deadlines, culprits, stragglers and bad nodes, as transcripts.

#include "tests/support/catch.h"
#include "tests/unit/transcript.h"

namespace tlcoord::test {
namespace {

struct Doing {
  Milliseconds idle{};
  std::string waiting_in;
  v1::Phase phase = v1::PHASE_STEP;
  Milliseconds longest_step = 1s;  // 0: none yet
  double compute_seconds = 0;
  Milliseconds suspended{};
};

class Watched : public Transcript {
 public:
  void begin(const std::vector<std::string>& overrides) {
    for (const char* name : {"a", "b", "c", "d"}) join(name, 1);
    job = submit(overrides);
  }

  // Returns the job's reason, once the coordinator has heard that and has had a look.
  std::string ranks_are(const std::vector<Doing>& ranks) {
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      const Doing& doing = ranks[rank];
      v1::RankReport report;
      report.mutable_progress()->set_phase(doing.phase);
      report.mutable_progress()->set_step_compute_seconds(doing.compute_seconds);
      report.mutable_progress()->set_step_growth(step_growth);
      v1::Activity& activity = *report.mutable_activity();
      activity.set_has_reported(true);
      activity.set_idle_ms(doing.idle.count());
      activity.set_suspended_ms(doing.suspended.count());
      activity.mutable_position()->set_waiting_in(doing.waiting_in);
      if (doing.longest_step > 0s)
        (*activity.mutable_longest_ms())[v1::PHASE_STEP] = doing.longest_step.count();
      tell(job, rank, report);
    }
    cluster.tick(now, effects);
    return status(job).reason();
  }

  std::vector<int> stragglers(const std::vector<double>& seconds) {
    std::vector<Doing> ranks;
    for (const double each : seconds) ranks.push_back({.compute_seconds = each});
    ranks_are(ranks);
    std::vector<int> named;
    const v1::JobStatus current = status(job);
    for (const v1::Straggler& straggler : current.stragglers()) named.push_back(straggler.rank());
    return named;
  }

  std::string job;
  double step_growth = 0;
};

}  // namespace

TEST_CASE_METHOD(Watched, "a step's deadline is learnt, and doubles after it has run out") {
  begin({});
  CHECK(ranks_are({{.idle = 1h, .longest_step = 0s}}).empty());
  CHECK(ranks_are({{.idle = 10s}}).empty());
  CHECK(ranks_are({{.idle = 50s, .longest_step = 10s}}).empty());
  CHECK_THAT(ranks_are({{.idle = 51s, .longest_step = 10s}}), has("rank 0 on a: no progress for 51"));
  exit(job, 0, killed(true));
  CHECK(status(job).failures(0).cause() == v1::CAUSE_STALLED);
  CHECK(ranks_are({{.idle = 10min, .longest_step = 0s}}).empty());
  CHECK(ranks_are({{.idle = 100s}}).empty());
  CHECK_THAT(ranks_are({{.idle = 101s}}), has("stalled"));
}

TEST_CASE_METHOD(Watched, "a step of long examples gets a deadline in proportion to its work") {
  step_growth = 4;
  begin({});
  CHECK(ranks_are({{.idle = 200s, .longest_step = 10s}}).empty());
  CHECK_THAT(ranks_are({{.idle = 201s, .longest_step = 10s}}), has("no progress"));
}

TEST_CASE_METHOD(Watched, "a deadline that runs out on a suspended rank says that it is suspended") {
  begin({"fault_tolerance.progress_timeout=2s"});
  CHECK(ranks_are({{.idle = 2s, .suspended = 1900ms}}).empty());
  CHECK_THAT(ranks_are({{.idle = 2050ms, .suspended = 1950ms}}), has("rank 0 on a: suspended for"));
}

TEST_CASE_METHOD(Watched, "the first step has an hour, and the first start all the time it needs") {
  begin({});
  CHECK_THAT(ranks_are({{.idle = 100h, .phase = v1::PHASE_START, .longest_step = 0s}}), has("is starting"));
  CHECK_THAT(ranks_are({{.idle = 61min, .longest_step = 0s}}), has("progress_timeout.step is auto: 1h"));
}

TEST_CASE_METHOD(Watched, "each phase has its own deadline, and the most patient counts") {
  begin({"parallel.dp=2", "fault_tolerance.progress_timeout={step: 2s, save: 1m, validation: never}"});
  CHECK(ranks_are({{.idle = 1s}, {.idle = 1h}}).empty());
  CHECK(ranks_are({{.idle = 1h, .phase = v1::PHASE_VALIDATION}, {.idle = 1h}}).empty());
  CHECK(ranks_are({{.idle = 59s, .phase = v1::PHASE_SAVE}, {.idle = 59s}}).empty());
  CHECK_THAT(ranks_are({{.idle = 61s, .phase = v1::PHASE_SAVE}, {61s, "the barrier"}}),
             has("rank 0 on a") && has("while saving") && has("progress_timeout.save"));
}

TEST_CASE_METHOD(Watched, "the culprit is the one rank that waits for nobody, or else unknown") {
  begin({"parallel.dp=3"});
  SECTION("one") {
    CHECK_THAT(ranks_are({{1min, "the sum"}, {1min}, {1min, "the sum"}}),
               has("rank 1 on b") && has("ranks 0 and 2 are waiting for it in the sum"));
  }
  SECTION("two") {
    CHECK_THAT(ranks_are({{1min}, {1min}, {1min, "the sum"}}), has("unknown, but among ranks 0 and 1"));
  }
  SECTION("none") {
    CHECK_THAT(ranks_are({{1min, "the sum"}, {1min, "the sum"}, {1min, "the sum"}}),
               has("the culprit is unknown"));
    for (int rank = 0; rank < 3; ++rank) exit(job, rank, killed(true));
    CHECK(status(job).failures(0).node().empty());
  }
}

TEST_CASE_METHOD(Watched, "a straggler is slow for its share of the work") {
  SECTION("among replicas") {
    begin({"parallel.dp=3", "train.global_batch_size=4"});
    CHECK(stragglers({2, 1, 1}).empty());
    CHECK(stragglers({2, 1, 2}) == std::vector{2});
    CHECK(stragglers({0.002, 0.001, 0.04}).empty());
  }
  SECTION("among stages") {
    begin({"parallel.pp=2"});
    CHECK(stragglers({1, 1.5}).empty());
    CHECK(stragglers({4, 1}) == std::vector{0});
  }
}

}  // namespace tlcoord::test
