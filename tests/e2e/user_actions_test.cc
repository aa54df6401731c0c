// Random actions of a user on one output folder. TL_ACTIONS_FIRST and TL_ACTIONS_COUNT choose the seeds.

#include <csignal>
#include <random>
#include <regex>

#include "tests/support/scripts.h"

namespace tlcoord::test {
namespace {

constexpr int kActions = 12;

class User {
 public:
  explicit User(int64_t seed) : random_(seed) { write_data(job_, 0); }

  void act() {
    const int kind = below(12);
    if (kind < 3) return train({});
    if (kind == 3) return train({"--fresh"});
    if (kind == 4) return stop_midway();
    if (kind == 5) return evaluate();
    if (kind == 6) return delete_a_part();
    if (kind == 7) write_data(job_, data_ = below(2));
    if (kind == 8) rate_ = fmt::format("0.00{}", 1 + below(3));
    if (kind == 9) seed_ = below(2);
    if (kind >= 10) steps_ = std::max<int64_t>(1, job_.last_step() + below(5) - 1);
    train({});
  }

 private:
  int below(int limit) { return static_cast<int>(random_() % limit); }

  static void write_data(const Scratch& folder, int version) {
    folder.write("train.uint16", contents(golden("train.uint16")).substr(size_t{2} * version));
  }

  Words settings(int64_t steps) const {
    return {fmt::format("train.steps={}", steps),
            fmt::format("train.seed={}", seed_),
            "data.shuffle=true",
            "train.optimizer={schedule: constant, warmup_steps: 0}",
            "train.optimizer.lr=" + rate_,
            "data.train=" + (job_ / "train.uint16").string()};
  }

  // All that a refused command must leave as it was.
  Words results() const {
    Words all = job_.checkpoints();
    for (const char* name : {"metrics.jsonl", "job.yaml", "model/model.safetensors"})
      all.push_back(path_exists(job_.output() / name) ? contents(job_.output() / name) : "");
    return all;
  }

  void train(const Words& flags) {
    const Words before = results();
    const Result result = job_.try_run(settings(steps_), flags);
    story_.push_back(fmt::format("run {} on data {} {}: {}", join(settings(steps_), " "), data_,
                                 join(flags, ""), result.err));
    INFO(join(story_, "\n"));
    if (!flags.empty()) REQUIRE(result.code == 0);
    if (result.code != 0) return require_refused(before, result);
    REQUIRE_THAT(contents(job_.output() / "job.yaml"),
                 has(fmt::format("steps: {}\n", steps_)) && has("lr: " + rate_));
    const Scratch again;
    replay(again / "out");
    REQUIRE((job_.weights() == contents(again / "out/model/model.safetensors")));
    REQUIRE(job_.metrics().back()["loss"] == json_lines(again / "out/metrics.jsonl").back()["loss"]);
    has_trained_ = true;
  }

  void require_refused(const Words& before, const Result& result) const {
    REQUIRE_THAT(result.err, has("--fresh"));
    REQUIRE((results() == before));
  }

  // Makes the run that job.yaml and run.log describe, with a stop at each change of the rate.
  void replay(const fs::path& output) const {
    const auto run = [&](Words words) {
      words.insert(words.begin(), {"run", job_.output() / "job.yaml", "--set", "output=" + output.string()});
      const Result result = tlcoord(words);
      INFO(result.err);
      REQUIRE(result.code == 0);
    };
    const std::string log = contents(job_.output() / "run.log");
    const std::regex change("lr changes from ([0-9.]+) to [0-9.]+ after step ([0-9]+)");
    std::map<int64_t, std::string> rates_until;
    for (std::sregex_iterator at(log.begin(), log.end(), change), end; at != end; ++at)
      rates_until.emplace(std::stoll((*at)[2]), (*at)[1]);
    for (const auto& [step, rate] : rates_until)
      run({"--set", fmt::format("train.steps={}", step), "--set", "train.optimizer.lr=" + rate});
    run({});
  }

  void stop_midway() {
    const Words before = results();
    const int64_t lines = std::ssize(job_.lines());
    Process run("tlcoord", job_.command("run", settings(1'000'000)));
    eventually("a step or a refusal",
               [&] { return !is_alive(run.pid()) || std::ssize(job_.lines()) > lines; });
    run.signal(SIGINT);
    const Result result = run.wait();
    story_.push_back("stop: " + result.err);
    INFO(join(story_, "\n"));
    if (result.err.find("saved at step") == std::string::npos) return require_refused(before, result);
    steps_ = job_.last_step() + 1;
    has_trained_ = true;
  }

  void evaluate() {
    const Words before = results();
    Words words = settings(steps_);
    words.emplace_back("task=evaluate");
    const Result result = job_.try_run(words);
    story_.push_back("evaluate: " + result.err);
    INFO(join(story_, "\n"));
    REQUIRE((results() == before));
    if (result.code != 0 || !has_trained_ || job_.lines().empty()) return;
    const Json evaluation = json_in(job_.output() / "evaluation.json");
    REQUIRE(is_within(text_of(evaluation["model"]), job_.output()));
  }

  void delete_a_part() {
    const Words parts = {"checkpoints", "model", "cache", "job.yaml", "metrics.jsonl"};
    const std::string& part = parts[below(5)];
    story_.push_back("delete " + part);
    fs::remove_all(job_.output() / part);
    if (part == "metrics.jsonl") steps_ += 1;  // a finished run writes no line again
  }

  std::mt19937_64 random_;
  JobFolder job_;
  Words story_;
  std::string rate_ = "0.001";
  int64_t steps_ = 3;
  int seed_ = 0;
  int data_ = 0;
  bool has_trained_ = false;
};

}  // namespace

TEST_CASE(
    "after any actions on an output, a command is refused or its result is the run that the folder "
    "describes") {
  const int64_t first = setting("TL_ACTIONS_FIRST", 0);
  for (int64_t seed = first; seed < first + setting("TL_ACTIONS_COUNT", 3); ++seed) {
    INFO("replay with TL_ACTIONS_FIRST=" << seed << " TL_ACTIONS_COUNT=1");
    User user(seed);
    for (int action = 0; action < kActions; ++action) user.act();
  }
}

}  // namespace tlcoord::test
