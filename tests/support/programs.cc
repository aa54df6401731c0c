#include "tests/support/programs.h"

#include <sys/wait.h>

#include <fstream>
#include <thread>

#include "common/base/host.h"
#include "common/base/text.h"
#include "common/rpc/access_file.h"
#include "tests/support/catch.h"

namespace tlcoord::test {
namespace {}  // namespace

void eventually(const std::string& what, const std::function<bool()>& holds) {
  const Time deadline = Clock::now() + std::chrono::minutes(2);
  while (!holds()) {
    if (Clock::now() > deadline) FAIL("gave up waiting for " << what);
    std::this_thread::sleep_for(Milliseconds(3));
  }
}

char process_state(pid_t pid) {
  std::string stat;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), stat);
  return stat.empty() ? 'Z' : stat.at(stat.rfind(')') + 2);
}

void suspend(pid_t pid) {
  kill(pid, SIGSTOP);
  for (const auto& thread : fs::directory_iterator(fmt::format("/proc/{}/task", pid))) {
    eventually("a thread to stop", [&] {
      const char state = process_state(std::stoi(thread.path().filename()));
      return state == 'T' || state == 'Z' || state == 'X';
    });
  }
}

Process::Process(const std::string& program, const Words& arguments, const Environment& extra) {
  const File out = File::create(scratch_ / "out");
  const File err = File::create(scratch_ / "err");
  Launch launch{
      .arguments = Words{sibling_program(program)} + arguments, .output = out.fd(), .errors = err.fd()};
  launch.environment.erase("TLCOORD_CONFIG");
  launch.environment["CUDA_VISIBLE_DEVICES"] = "";
  launch.environment["TMPDIR"] = scratch_.path();  // so that nothing stays behind a kill
  for (const auto& [name, value] : extra) launch.environment[name] = value;
  pid_ = spawn(launch);
}

Process::~Process() {
  if (exit_) return;
  signal(SIGKILL);
  waitpid(pid_, nullptr, 0);
}

void Process::signal(int number) const { kill(pid_, number); }

Result Process::wait() {
  eventually("a process to end", [&] { return exit_ || (exit_ = try_reap(pid_)); });
  return {exit_->signal != 0 ? 128 + exit_->signal : exit_->code, out(), err()};
}

Result tlcoord(const Words& arguments, const Environment& extra) {
  return Process("tlcoord", arguments, extra).wait();
}

JobFolder::JobFolder(const std::string& name) {
  const Json source = golden_case("training.json", name);
  Json job = {{"output", "out"},
              {"resources", {{"threads_per_rank", 1}}},
              {"model", {{"path", golden(source["model"])}}},
              {"data",
               {{"train", golden("train.uint16")},
                {"validation", golden("validation.uint16")},
                {"sequence_length", source["sequence_length"]},
                {"shuffle", false}}},
              {"train", source["train"]}};
  if (name == "examples") {
    job["data"]["train"] = golden("examples.jsonl");
    job["data"]["validation"] = copy(golden("examples.jsonl"), "validation.jsonl");
  }
  job["train"]["optimizer"].emplace("decay_steps",
                                    source["train"]["steps"]);  // stays when a test changes the steps
  write("job.json", job.dump(1));
}

Words JobFolder::command(const std::string& verb, const Words& overrides, const Words& flags) const {
  Words words = Words{verb, path() / "job.json"} + flags;
  for (const std::string& assignment : overrides) words = words + Words{"--set", assignment};
  return words;
}

Result JobFolder::run(const Words& overrides, const Words& flags, const Environment& extra) const {
  Result result = try_run(overrides, flags, extra);
  INFO(result.err);
  REQUIRE(result.code == 0);
  return result;
}

std::vector<Json> json_lines(const fs::path& path) {
  if (!path_exists(path)) return {};
  Words texts = split(contents(path), '\n');
  texts.pop_back();
  std::vector<Json> parsed;
  for (const std::string& text : texts) parsed.push_back(Json::parse(text));
  return parsed;
}

std::vector<Json> JobFolder::metrics() const {
  std::map<int64_t, Json> by_step;
  for (const Json& line : lines()) {
    Json& kept = by_step[line["step"]];
    if (kept.is_null() || kept["generation"] < line["generation"]) kept = line;
  }
  std::vector<Json> ordered;
  for (const auto& [step, line] : by_step) ordered.push_back(line);
  return ordered;
}

int64_t JobFolder::last_step() const {
  if (!path_exists(output() / "metrics.jsonl")) return 0;
  const File file = File::open_to_read(output() / "metrics.jsonl");
  const Words tail = split(file.read_at(std::max<int64_t>(0, file.size() - 2048), 2048), '\n');
  return tail.size() < 2 ? 0 : Json::parse(tail[tail.size() - 2])["step"].get<int64_t>();
}

Words JobFolder::checkpoints() const {
  Words names;
  std::error_code none_yet;
  for (const auto& entry : fs::directory_iterator(output() / "checkpoints", none_yet))
    names.push_back(entry.path().filename());
  std::sort(names.begin(), names.end());
  return names;
}

Words layout(int dp, int tp, int pp, Words more) {
  more.insert(more.begin(), fmt::format("parallel={{dp: {}, tp: {}, pp: {}}}", dp, tp, pp));
  return more;
}

void check_same_curve(const std::vector<Json>& actual, const std::vector<Json>& expected, double relative) {
  REQUIRE(actual.size() == expected.size());
  REQUIRE(!expected.empty());
  for (size_t i = 0; i < expected.size(); ++i) {
    for (const char* key : {"step", "loss", "grad_norm", "lr", "validation_loss", "aux_loss",
                            "max_expert_load", "min_expert_load"}) {
      if (!expected[i].contains(key)) continue;
      INFO(key << " of step " << i + 1);
      REQUIRE_THAT(actual[i].at(key).get<double>(), near(expected[i][key], relative));
    }
  }
}

std::vector<Json> golden_metrics(const std::string& name) {
  return golden_case("training.json", name)["metrics"];
}

void require_more_steps(const JobFolder& job) {
  // After a rollback, the last line is not the furthest step. Parsing a long run's lines would take a core
  // from it.
  constexpr std::string_view kKey = R"({"step":)";
  const fs::path path = job.output() / "metrics.jsonl";
  const std::string text = path_exists(path) ? contents(path) : "";
  int64_t before = 0;
  for (size_t at = 0; (at = text.find(kKey, at)) != std::string::npos;) {
    at += kKey.size();
    before = std::max<int64_t>(before, std::strtoll(&text[at], nullptr, 10));
  }
  eventually("more steps", [&] { return job.last_step() > before + 2; });
}

void check_as_if_undisturbed(const JobFolder& job, Words settings, const std::string& golden_case) {
  const JobFolder undisturbed(golden_case);
  settings.push_back(fmt::format("train.steps={}", job.last_step()));
  if (!job.metrics().back().contains("validation_loss")) settings.emplace_back("data.validation=[]");
  Process run("tlcoord", undisturbed.command("run", settings));
  // It may be long, so the patience is for each step.
  for (int64_t step = 0; is_alive(run.pid()); step = undisturbed.last_step())
    eventually("the undisturbed run", [&] { return undisturbed.last_step() > step || !is_alive(run.pid()); });
  INFO(run.err());
  REQUIRE(run.wait().code == 0);
  check_same_curve(job.metrics(), undisturbed.metrics(), 0);
  const bool is_exported = path_exists(job.output() / "model");
  if (!is_exported) REQUIRE(tlcoord({"export", job.output(), job.output() / "model"}).code == 0);
  CHECK((job.weights() == undisturbed.weights()));
}

TestCluster::TestCluster(const Words& flags, const fs::path& state, std::string address)
    : flags_(flags), address_(std::move(address)) {
  if (!state.empty()) copy(state, "state");
  start_coordinator();
}

void TestCluster::start_coordinator() {
  coordinator_.reset();
  coordinator_ = std::make_unique<Process>(
      "tlcoord", Words{"serve", "--state-dir", path() / "state", "--listen", address_} + flags_);
  eventually("the coordinator", [&] { return coordinator_->err().find("serving on") != std::string::npos; });
  address_ = read_access_file(path() / "state/client.yaml").address.to_string();
}

Process& TestCluster::start_worker(const std::string& name, int slots, const Words& flags,
                                   const Environment& extra) {
  workers_.erase(name);
  const fs::path before = fs::current_path();
  make_folders(path() / name);
  fs::current_path(path() / name);
  workers_[name] = std::make_unique<Process>(
      "tlworker",
      Words{"--config", path() / "state/worker.yaml", "--state-dir", "state", "--work-dir", "work", "--name",
            name, "--cpu-slots", std::to_string(slots)} +
          flags,
      extra);
  fs::current_path(before);
  eventually("worker " + name, [&] { return worker(name).err().find("connected to") != std::string::npos; });
  return worker(name);
}

Process& TestCluster::start_bad_worker(const std::string& name, int slots) {
  const fs::path library = sibling_program("tlcoord").parent_path() / "../tests/libbad_hardware.so";
  return start_worker(name, slots, {}, {{"LD_PRELOAD", library}});
}

fs::path TestCluster::create_token(const std::string& name, const Words& flags) const {
  const Result result = tlcoord(Words{"token", "create", name, "--state-dir", path() / "state"} + flags);
  REQUIRE(result.code == 0);
  return write(name + ".yaml", result.out);
}

Words TestCluster::with_config(Words arguments) const {
  arguments.insert(std::ranges::find(arguments, "--"), {"--config", path() / "state/client.yaml"});
  return arguments;
}

Json TestCluster::query(Words arguments) const {
  const Result result = call(std::move(arguments) + Words{"--json"});
  if (result.code != 0) FAIL(result.err);
  return Json::parse(result.out);
}

std::string TestCluster::submit(const JobFolder& job, const Words& overrides, const Words& flags) const {
  const Result result = call(job.command("submit", overrides, flags));
  INFO(result.err);
  REQUIRE(result.code == 0);
  return std::string(trim(result.out));
}

Json TestCluster::running(const std::string& job, int attempt) const {
  Json latest;
  eventually(fmt::format("attempt {} to run", attempt), [&] {
    latest = status(job);
    if (latest["state"] == "failed" || latest["state"] == "succeeded") FAIL(latest.dump(1));
    return latest["state"] == "running" && latest["attempt"] == attempt;
  });
  return latest;
}

Json TestCluster::finish(const std::string& job) const {
  const Result result = call({"wait", job});
  Json last = status(job);
  CHECK(result.code == (last["state"] == "succeeded" ? 0 : 1));
  return last;
}

}  // namespace tlcoord::test
