// scale_bench FOLDER PID WORKERS: simulated workers against the real coordinator whose state folder and
// process these are. Each has its own TLS connection and the real worker core; only its ranks are
// make-believe.

#include <grpcpp/completion_queue.h>
#include <unistd.h>

#include <deque>
#include <fstream>

#include "common/base/host.h"
#include "common/base/text.h"
#include "common/rpc/channel.h"
#include "common/spec/job_file.h"
#include "proto/services.grpc.pb.h"
#include "worker/core/node.h"

namespace tlcoord {
namespace {

constexpr int kSlots = 8;
constexpr double kSecondsToWatch = 10;

// A completion queue's tag.
using Callback = std::function<void()>;

class SimulatedWorker {
 public:
  SimulatedWorker(const Access& access, int number, grpc::CompletionQueue& queue)
      : node_(describe(number), std::chrono::minutes(10), Clock::now()),
        stub_(v1::WorkerService::NewStub(open_channel(access))),
        context_(call_context(access, std::nullopt)),
        stream_(stub_->AsyncExchange(context_.get(), &queue, &on_start_)) {}

  bool is_admitted() const { return is_admitted_; }
  int ranks_started() const { return ranks_started_; }
  void tick() {
    if (Clock::now() >= node_.next_decision()) decide();
  }

 private:
  static v1::NodeInfo describe(int number) {
    v1::NodeInfo info;
    info.set_name(fmt::format("node-{:04}", number));
    info.set_incarnation("1");
    info.set_address("127.0.0.1");
    info.set_cpu_slots(kSlots);
    info.set_cpu_cores(kSlots);
    info.set_memory_bytes(int64_t{1} << 40);
    return info;
  }

  void decide() {
    NodeEffects effects = node_.decide(Clock::now());
    if (effects.report) next_ = std::move(effects.report);
    for (const v1::RankStart& start : effects.start) {
      const RankKey key{AttemptKey::of(start.attempt()), start.rank()};
      v1::FromRank message;
      message.mutable_progress()->set_phase(v1::PHASE_TRAINING);
      node_.started(key, ++ranks_started_);
      node_.heard(key, message);
    }
    if (!effects.start.empty()) return decide();
    if (!next_ || !std::exchange(may_write_, false)) return;
    stream_->Write(*std::exchange(next_, std::nullopt), &on_written_);
  }

  Callback on_written_ = [this] {
    may_write_ = true;
    decide();
  };
  Callback on_start_ = [this] {
    stream_->Read(&assignment_, &on_read_);
    on_written_();
  };
  Callback on_read_ = [this] {
    is_admitted_ = true;
    node_.assigned(assignment_, Clock::now());
    stream_->Read(&assignment_, &on_read_);
    decide();
  };

  Node node_;
  std::unique_ptr<v1::WorkerService::Stub> stub_;
  std::unique_ptr<grpc::ClientContext> context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<v1::WorkerReport, v1::Assignment>> stream_;
  v1::Assignment assignment_;
  std::optional<v1::WorkerReport> next_;
  bool may_write_ = false;
  bool is_admitted_ = false;
  int ranks_started_ = 0;
};

class Fleet {
 public:
  void add(const Access& access) { workers_.emplace_back(access, static_cast<int>(workers_.size()), queue_); }

  // Returns the seconds until `holds` for every worker.
  double run_until(const std::function<bool(const SimulatedWorker&)>& holds) {
    const Time start = Clock::now();
    while (!std::all_of(workers_.begin(), workers_.end(), holds)) {
      for (SimulatedWorker& worker : workers_) worker.tick();
      const auto deadline = std::chrono::system_clock::now() + Milliseconds(2);
      void* tag = nullptr;
      for (bool ok = false; queue_.AsyncNext(&tag, &ok, deadline) == grpc::CompletionQueue::GOT_EVENT;) {
        if (!ok) throw Error("a worker's stream broke");
        (*static_cast<Callback*>(tag))();
      }
    }
    return seconds_since(start);
  }

 private:
  grpc::CompletionQueue queue_;
  std::deque<SimulatedWorker> workers_;
};

std::vector<std::string> stat_of(const std::string& pid) {
  std::string line;
  std::getline(std::ifstream("/proc/" + pid + "/stat"), line);
  return split(line, ' ');
}

double cpu_seconds(const std::string& pid) {
  return (std::stod(stat_of(pid).at(13)) + std::stod(stat_of(pid).at(14))) /
         static_cast<double>(sysconf(_SC_CLK_TCK));
}

[[noreturn]] void measure(const fs::path& state, const std::string& pid, int count) {
  const Access for_workers = read_access_file(state / "worker.yaml");
  const Access for_client = read_access_file(state / "client.yaml");
  const auto client = v1::ClientService::NewStub(open_channel(for_client));
  Fleet fleet;
  double join_seconds = 0;
  for (int number = 1; number <= count; ++number) {
    fleet.add(for_workers);
    if (number % 50 == 0 || number == count) join_seconds += fleet.run_until(&SimulatedWorker::is_admitted);
  }

  v1::SubmitRequest request;
  write_file(state / "job.yaml",
             "{model: {config: {n_embd: 1024, n_head: 16, n_layer: 40}}, data: {train: none}, train: {steps: "
             "1, global_batch_size: 8000}}");
  *request.mutable_job() =
      load_job_file(state / "job.yaml", {fmt::format("parallel={{dp: {}, tp: 8, pp: 10}}", count / 10)}).job;
  v1::SubmitReply reply;
  const Time submitted = Clock::now();
  if (!client->Submit(call_context(for_client, std::nullopt).get(), request, &reply).ok() ||
      reply.has_refusal())
    throw Error("the job was refused: {}", reply.refusal().message());
  fleet.run_until([](const SimulatedWorker& worker) { return worker.ranks_started() == kSlots; });
  const double delivery_seconds = seconds_since(submitted);

  const double cpu_before = cpu_seconds(pid);
  const Time watched = Clock::now();
  fleet.run_until(
      [&](const SimulatedWorker& /*worker*/) { return seconds_since(watched) >= kSecondsToWatch; });
  const double cores = (cpu_seconds(pid) - cpu_before) / seconds_since(watched);

  v1::JobRequest job;
  job.set_job(reply.job());
  v1::JobStatus status;
  if (!client->GetJob(call_context(for_client, std::nullopt).get(), job, &status).ok())
    throw Error("the job is gone");
  const bool is_calm =
      status.state() == v1::JOB_STATE_RUNNING && status.attempt() == 0 && status.reason().empty();
  fmt::print("| {} | {} | {:.2f} | {:.3f} | {:.3f} | {} | {} |\n", count, status.world_size(), join_seconds,
             delivery_seconds, cores, std::stoll(stat_of(pid).at(23)) * getpagesize() >> 20,
             is_calm ? "none" : "SOME");
  std::fflush(stdout);
  _exit(is_calm ? kExitOk : kExitFailed);
}

}  // namespace
}  // namespace tlcoord

int main(int argc, char** argv) {
  try {
    if (argc != 4) throw tlcoord::InputError("run it through scripts/bench scale");
    tlcoord::raise_descriptor_limit();
    tlcoord::measure(argv[1], argv[2], std::stoi(argv[3]));
  } catch (const std::exception& error) {
    fmt::print(stderr, "scale_bench: {}\n", error.what());
    return tlcoord::exit_status_for(error);
  }
}
