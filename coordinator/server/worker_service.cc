#include <optional>

#include "coordinator/server/services.h"
#include "proto/services.grpc.pb.h"

namespace tlcoord {
namespace {

// One worker's stream. It takes no thread, and deletes itself when gRPC is done with it.
class ExchangeReactor final : public grpc::ServerBidiReactor<v1::WorkerReport, v1::Assignment>,
                              public WorkerSession {
 public:
  ExchangeReactor(Coordinator& coordinator, const grpc::Status& admission) : coordinator_(coordinator) {
    admission.ok() ? StartRead(&report_) : Finish(admission);
  }

  void send(v1::Assignment assignment) override {
    const std::lock_guard lock(mutex_);
    next_ = std::move(assignment);
    proceed();
  }

 private:
  void OnReadDone(bool ok) override {
    grpc::Status status;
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
  WorkerService(Coordinator& coordinator, std::string token)
      : coordinator_(coordinator), token_(std::move(token)) {}

  using WithCallbackMethod_Exchange::Exchange;
  grpc::ServerBidiReactor<v1::WorkerReport, v1::Assignment>* Exchange(
      grpc::CallbackServerContext* context) override {
    return new ExchangeReactor(coordinator_, guarded(*context, token_, "worker.yaml", [] {}));
  }

  grpc::Status AppendLog(grpc::ServerContext* context, const v1::LogChunk* chunk,
                         v1::LogStored* stored) override {
    return guarded(*context, token_, "worker.yaml", [&] {
      const LogKey key{chunk->attempt().number(), chunk->rank()};
      const std::string job = coordinator_.read([&](const Cluster& cluster) {
        const Job& known = cluster.job(chunk->attempt().job());
        const v1::AttemptRecord& latest = known.record().attempt();
        if (chunk->attempt().cluster() != cluster.id() || key.attempt < 0 || key.attempt > latest.number() ||
            key.rank < 0 || key.rank >= latest.ranks_size()) {
          throw InputError("this cluster has no such rank");
        }
        return known.id();
      });
      stored->set_bytes(coordinator_.logs().append(job, key, chunk->offset(), chunk->data()));
    });
  }

 private:
  Coordinator& coordinator_;
  std::string token_;
};

}  // namespace

std::unique_ptr<grpc::Service> make_worker_service(Coordinator& coordinator, const std::string& token) {
  return std::make_unique<WorkerService>(coordinator, token);
}

}  // namespace tlcoord
