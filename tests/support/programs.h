#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/base/process.h"
#include "tests/support/scratch.h"

// The real programs, as a user starts them.
namespace tlcoord::test {

using Words = std::vector<std::string>;

inline Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Polls until `holds`, and fails the test if that takes two minutes.
void eventually(const std::string& what, const std::function<bool()>& holds);

char process_state(pid_t pid);  // as in /proc; 'Z' too for one that is gone
inline bool is_alive(pid_t pid) { return process_state(pid) != 'Z'; }
void suspend(pid_t pid);  // returns once every thread has stopped

struct Result {
  int code = 0;
  std::string out;
  std::string err;
};

// A child that is killed when the test ends.
class Process {
 public:
  Process(const std::string& program, const Words& arguments, const Environment& extra = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }
  void signal(int number) const;
  std::string out() const { return contents(scratch_ / "out"); }
  std::string err() const { return contents(scratch_ / "err"); }
  Result wait();

 private:
  Scratch scratch_;
  pid_t pid_;
  std::optional<ChildExit> exit_;
};

Result tlcoord(const Words& arguments, const Environment& extra = {});

// The whole lines so far.
std::vector<Json> json_lines(const fs::path& path);

// A job file in a folder of its own, with its output beside it.
class JobFolder : public Scratch {
 public:
  // Starts as the golden case `name`.
  explicit JobFolder(const std::string& name = "base");

  fs::path output() const { return path() / "out"; }
  Words command(const std::string& verb, const Words& overrides, const Words& flags = {}) const;
  Result try_run(const Words& overrides = {}, const Words& flags = {}, const Environment& extra = {}) const {
    return tlcoord(command("run", overrides, flags), extra);
  }
  // Requires success.
  Result run(const Words& overrides = {}, const Words& flags = {}, const Environment& extra = {}) const;

  std::vector<Json> lines() const { return json_lines(output() / "metrics.jsonl"); }
  // The line that counts for each step, in order.
  std::vector<Json> metrics() const;
  int64_t last_step() const;
  Words checkpoints() const;
  fs::path checkpoint(const std::string& name) const { return output() / "checkpoints" / name; }
  std::string weights() const { return contents(output() / "model/model.safetensors"); }
};

inline const std::string kEndless = "train.steps=100000000";

// bf16 has 8 bits. A loss averages its rounding errors away, and a gradient norm less so.
inline constexpr double kBf16Tolerance = 0x1p-6;

Words layout(int dp, int tp, int pp, Words more = {});

// Loss, gradient norm, rate and any validation loss agree to `relative`; 0 asks for the same bits.
void check_same_curve(const std::vector<Json>& actual, const std::vector<Json>& expected, double relative);
std::vector<Json> golden_metrics(const std::string& name);

inline const Words kQuickHeartbeats = {"--heartbeat-interval", "200ms", "--heartbeat-timeout", "3s"};

void require_more_steps(const JobFolder& job);
// Against a run of as many steps with these settings, bit for bit.
void check_as_if_undisturbed(const JobFolder& job, Words settings, const std::string& golden_case = "base");

// A coordinator and its workers on loopback.
class TestCluster : public Scratch {
 public:
  // Starts from a copy of `state`, if given.
  explicit TestCluster(const Words& flags = {}, const fs::path& state = {},
                       std::string address = "127.0.0.1:0");

  void start_coordinator();  // again, on the same port
  Process& coordinator() { return *coordinator_; }
  // Returns once it is ready. Its working folder is `path() / name`.
  Process& start_worker(const std::string& name, int slots, const Words& flags = {},
                        const Environment& extra = {});
  // One whose ranks have the troubles of bad_hardware.cc, while `name`/TROUBLE exists.
  Process& start_bad_worker(const std::string& name, int slots);
  Process& worker(const std::string& name) { return *workers_.at(name); }

  // Returns its config file. `flags` are those of `token create`.
  fs::path create_token(const std::string& name, const Words& flags = {}) const;
  Words with_config(Words arguments) const;
  Result call(const Words& arguments) const { return tlcoord(with_config(arguments)); }
  Json query(Words arguments) const;
  Json status(const std::string& job) const { return query({"status", job}); }
  std::string submit(const JobFolder& job, const Words& overrides, const Words& flags = {}) const;
  // Returns the status once that attempt is running.
  Json running(const std::string& job, int attempt = 0) const;
  // Returns the final status.
  Json finish(const std::string& job) const;

 private:
  Words flags_;
  std::string address_;
  std::unique_ptr<Process> coordinator_;
  std::map<std::string, std::unique_ptr<Process>> workers_;
};

// The golden models that stand for the Llama-style families and their options.
inline const Words kGoldenFamilies = {"llama", "qwen2",  "qwen3",         "mistral",   "yarn",   "phi3",
                                      "phi4",  "gemma3", "gemma3_vision", "qwen3_moe", "mixtral"};

// The case `name` of training.json or generation.json, or the one that the model of that name has in its own
// folder.
inline Json golden_case(const char* file, const std::string& name) {
  const fs::path own = golden(name) / "expected.json";
  return fs::exists(own) ? json_in(own).at(file) : json_in(golden(file)).at(name);
}

}  // namespace tlcoord::test
