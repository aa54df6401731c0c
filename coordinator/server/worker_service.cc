#include <optional>

#include "coordinator/server/services.h"
#include "coordinator/server/session_calls.h"
#include "proto/services.grpc.pb.h"

namespace tlcoord {
namespace {

constexpr int64_t kMaxLogOffset = int64_t{1} << 43;  // what every common file system takes

// One worker's stream. It takes no thread, and deletes itself when gRPC is done with it.
class ExchangeReactor final : public grpc::ServerBidiReactor<v1::WorkerReport, v1::Assignment>,
                              public WorkerSession {
 public:
  // `check_token` is called for every report, so that a revoked token ends the stream.
  ExchangeReactor(Coordinator& coordinator, std::function<grpc::Status()> check_token)
      : coordinator_(coordinator), check_token_(std::move(check_token)) {
    const grpc::Status admission = check_token_();
    if (admission.ok()) {
      StartRead(&report_);
    } else {
      Finish(admission);
    }
  }

  void send(v1::Assignment assignment) override {
    const std::lock_guard lock(mutex_);
    next_ = std::move(assignment);
    proceed();
  }

 private:
  void OnReadDone(bool ok) override {
    grpc::Status status = check_token_();
    ok = ok && status.ok();
    try {
      if (ok && !node_.empty() && report_.node().name() != node_)
        throw InputError("a stream serves one node");
      if (ok && coordinator_.report(*this, report_, node_.empty())) {
        node_ = report_.node().name();
        StartRead(&report_);
        return;
      }
    } catch (const std::exception& error) {
      status = to_status(error);
    }
    coordinator_.close(*this, node_);
    std::unique_lock lock(mutex_);
    ending_ = status;
    finish_if_idle(lock);
  }

  void OnWriteDone(bool /*ok*/) override {
    std::unique_lock lock(mutex_);
    in_flight_.reset();
    proceed();
    finish_if_idle(lock);
  }

  void OnDone() override { delete this; }

  void proceed() {
    if (in_flight_ || !next_ || ending_) return;
    in_flight_ = std::exchange(next_, std::nullopt);
    StartWrite(&*in_flight_);
  }

  void finish_if_idle(std::unique_lock<std::mutex>& lock) {
    if (!ending_ || in_flight_) return;
    lock.unlock();
    Finish(*ending_);
  }

  Coordinator& coordinator_;
  std::function<grpc::Status()> check_token_;
  v1::WorkerReport report_;
  std::string node_;
  std::mutex mutex_;
  std::optional<v1::Assignment> in_flight_;
  std::optional<v1::Assignment> next_;
  std::optional<grpc::Status> ending_;
};

class WorkerService final
    : public v1::WorkerService::WithCallbackMethod_Exchange<v1::WorkerService::Service> {
 public:
  explicit WorkerService(const Services& services) : services_(services) {}

  using WithCallbackMethod_Exchange::Exchange;
  grpc::ServerBidiReactor<v1::WorkerReport, v1::Assignment>* Exchange(
      grpc::CallbackServerContext* context) override {
    return new ExchangeReactor(coordinator_, [this, context] {
      return guarded(*context, credentials_, UserRole::kWorker, [](const Token&) {});
    });
  }

  grpc::Status AppendLog(grpc::ServerContext* context, const v1::LogChunk* chunk,
                         v1::LogStored* stored) override {
    return guarded(*context, credentials_, UserRole::kWorker, [&](const Token& /*token*/) {
      const LogKey key{chunk->attempt().number(), chunk->rank(), chunk->is_stderr()};
      const std::string job = coordinator_.read([&](const Cluster& cluster) {
        const Job& known = cluster.job(chunk->attempt().job());
        const v1::AttemptRecord& latest = known.record().attempt();
        if (chunk->attempt().cluster() != cluster.id() || key.attempt < 0 || key.attempt > latest.number() ||
            key.rank < 0 || key.rank >= world_size(known.spec()) || chunk->offset() < 0 ||
            chunk->offset() > kMaxLogOffset) {
          throw InputError("this cluster has no such rank");
        }
        return known.id();
      });
      stored->set_bytes(coordinator_.logs().append(job, key, *chunk));
    });
  }

  grpc::Status Relay(grpc::ServerContext* context, SessionStream* stream) override {
    return guarded(*context, credentials_, UserRole::kWorker, [&](const Token& /*token*/) {
      v1::SessionData first;
      if (!stream->Read(&first)) return;
      if (first.start().has_unpack()) return serve_unpack(services_, first.start(), *stream);
      services_.switchboard.answer(first.start().id(), {*context, *stream});
    });
  }

 private:
  Services services_;
  Coordinator& coordinator_ = services_.coordinator;
  Credentials& credentials_ = services_.credentials;
};

}  // namespace

std::unique_ptr<grpc::Service> make_worker_service(const Services& services) {
  return std::make_unique<WorkerService>(services);
}

}  // namespace tlcoord
