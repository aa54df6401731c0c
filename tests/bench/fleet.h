#pragma once

// Simulated workers against a real coordinator. Each has its own TLS connection and the real worker core;
// only its ranks and its prepare step are make-believe.

#include <grpcpp/completion_queue.h>

#include <deque>
#include <future>

#include "common/rpc/channel.h"
#include "common/spec/job_file.h"
#include "proto/attempt.proto.h"
#include "proto/errand.proto.h"
#include "proto/job/data.proto.h"
#include "proto/job/resources.proto.h"
#include "proto/services.grpc.pb.h"
#include "worker/core/node.h"

namespace tlcoord {

// A completion queue's tag.
using Callback = std::function<void()>;

class SimulatedWorker {
 public:
  static constexpr int kSlots = 8;

  SimulatedWorker(const Access& access, int number, grpc::CompletionQueue& queue)
      : node_(describe(number), std::chrono::minutes(10), Clock::now()),
        stub_(v1::WorkerService::NewStub(open_channel(access))),
        context_(call_context(access, std::nullopt)),
        stream_(stub_->AsyncExchange(context_.get(), &queue, &on_start_)) {}

  bool is_admitted() const { return is_admitted_; }
  bool is_full() const { return std::ssize(ranks_) == kSlots; }
  void report(const v1::FromRank& message) {
    for (const RankKey& key : ranks_) node_.heard(key, message);
    decide();
  }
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

  void prepare(const v1::Errand& errand) {
    v1::ErrandReport news;
    news.mutable_result()->set_outcome(v1::ErrandResult::DONE);
    news.mutable_result()->mutable_preparation()->set_sequence_length(errand.job().data().sequence_length());
    node_.heard_from_errand(AttemptKey::of(errand.id()), news);
    node_.errand_exited(AttemptKey::of(errand.id()), "it exited");
  }

  void decide() {
    NodeEffects effects = node_.decide(Clock::now());
    if (effects.report) next_ = std::move(effects.report);
    for (const v1::RankStart& start : effects.start) {
      const RankKey key{AttemptKey::of(start.attempt()), start.rank()};
      v1::FromRank message;
      message.mutable_progress()->set_phase(v1::PHASE_STEP);
      ranks_.push_back(key);
      node_.started(key, static_cast<int>(ranks_.size()));
      node_.heard(key, message);
    }
    for (const v1::Errand& errand : effects.start_errands) prepare(errand);
    if (!effects.start.empty() || !effects.start_errands.empty()) return decide();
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
  std::vector<RankKey> ranks_;
};

class Fleet {
 public:
  // Takes the coordinator's state folder.
  explicit Fleet(fs::path state)
      : state_(std::move(state)),
        for_client_(read_access_file(state_ / "client.yaml")),
        client_(v1::ClientService::NewStub(open_channel(for_client_))) {}

  // Returns the seconds that it took.
  double join(int count) {
    const Access access = read_access_file(state_ / "worker.yaml");
    double seconds = 0;
    for (int number = 0; number < count; ++number) {
      workers_.emplace_back(access, number, queue_);
      if (number % 50 == 49 || number == count - 1) seconds += run_until(&SimulatedWorker::is_admitted);
    }
    return seconds;
  }

  // Of a job that takes every slot. Returns the seconds until all its ranks have started.
  double start_job(int stages) {
    write_file(
        state_ / "job.yaml",
        "{model: {config: {n_embd: 1024, n_head: 16, n_layer: 40}}, data: {train: none}, train: {steps: "
        "100000, global_batch_size: 8000}, monitoring: {interval: 100ms}}");
    const std::string layout = fmt::format("parallel={{dp: {}, tp: {}, pp: {}}}", workers_.size() / stages,
                                           SimulatedWorker::kSlots, stages);
    v1::SubmitRequest request;
    *request.mutable_job() = load_job_file(state_ / "job.yaml", {layout}).job;
    const Time submitted = Clock::now();
    run_beside([&] { job_.set_job(submit(for_client_, request)); });
    run_until(&SimulatedWorker::is_full);
    return seconds_since(submitted);
  }

  // Programs of ten owners and four sizes. Returns the seconds that it took.
  double queue_jobs(int count) {
    write_file(state_ / "queued.yaml", "{command: [program], resources: {device: cpu}}");
    v1::SubmitRequest request;
    *request.mutable_job() = load_job_file(state_ / "queued.yaml", {}).job;
    std::vector<Access> owners;
    for (int owner = 0; owner < 10; ++owner)
      owners.push_back(read_access_file(state_ / fmt::format("owner-{}.yaml", owner)));
    return run_beside([&] {
      for (int index = 0; index < count; ++index) {
        request.mutable_job()->mutable_resources()->set_world_size(1 << index % 4);
        submit(owners[index % owners.size()], request);
      }
    });
  }

  v1::JobStatus job_status() {
    v1::JobStatus status;
    if (!client_->GetJob(call_context(for_client_, std::nullopt).get(), job_, &status).ok())
      throw Error("the job is gone");
    return status;
  }

  // From every rank.
  void report(const v1::FromRank& message) {
    for (SimulatedWorker& worker : workers_) worker.report(message);
  }

  void run_for(double seconds) {
    const Time start = Clock::now();
    run_until([&](const SimulatedWorker& /*worker*/) { return seconds_since(start) >= seconds; });
  }

 private:
  std::string submit(const Access& access, const v1::SubmitRequest& request) {
    v1::SubmitReply reply;
    if (!client_->Submit(call_context(access, std::nullopt).get(), request, &reply).ok() ||
        reply.has_refusal())
      throw Error("the job was refused: {}", reply.refusal().message());
    return reply.job();
  }

  // Keeps the workers running meanwhile. Returns the seconds that it took.
  double run_beside(const std::function<void()>& work) {
    std::future<void> done = std::async(std::launch::async, work);
    const double seconds = run_until([&](const SimulatedWorker& /*worker*/) {
      return done.wait_for(Milliseconds(0)) == std::future_status::ready;
    });
    done.get();
    return seconds;
  }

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

  fs::path state_;
  Access for_client_;
  std::unique_ptr<v1::ClientService::Stub> client_;
  v1::JobRequest job_;
  grpc::CompletionQueue queue_;
  std::deque<SimulatedWorker> workers_;
};

}  // namespace tlcoord
