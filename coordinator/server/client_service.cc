#include "common/base/text.h"
#include "coordinator/core/job_status.h"
#include "coordinator/server/log_feed.h"
#include "coordinator/server/services.h"
#include "proto/services.grpc.pb.h"

namespace tlcoord {
namespace {

using grpc::ServerContext;
using grpc::ServerWriter;
using grpc::Status;

constexpr Milliseconds kProgressPeriod{100};
constexpr Milliseconds kWaitForConfig{5000};

class ClientService final : public v1::ClientService::Service {
 public:
  ClientService(Coordinator& coordinator, std::string token)
      : coordinator_(coordinator), token_(std::move(token)) {}

  Status Submit(ServerContext* context, const v1::SubmitRequest* request, v1::SubmitReply* reply) override {
    return serve(context, [&] {
      try {
        const std::string id = coordinator_.submit(*request);
        // If a worker has to read config.json, its answer may still turn into a refusal.
        if (!request->wait_for_workers()) {
          coordinator_.wait_until([&](const Cluster& cluster) { return !cluster.job(id).needs_config(); },
                                  kWaitForConfig);
        }
        const v1::Refusal refusal =
            coordinator_.read([&](const Cluster& cluster) { return cluster.job(id).record().refusal(); });
        if (!refusal.message().empty()) throw JobError(refusal.key(), "{}", refusal.message());
        reply->set_job(id);
      } catch (const JobError& error) {
        reply->mutable_refusal()->set_key(error.key());
        reply->mutable_refusal()->set_message(printable(error.what()));
      }
    });
  }

  Status Cancel(ServerContext* context, const v1::JobRequest* request, v1::JobStatus* status) override {
    return serve(context, [&] {
      coordinator_.cancel(request->job());
      *status = current_status(request->job());
    });
  }

  Status GetJob(ServerContext* context, const v1::JobRequest* request, v1::JobStatus* status) override {
    return serve(context, [&] { *status = current_status(request->job()); });
  }

  Status WatchJob(ServerContext* context, const v1::JobRequest* request,
                  ServerWriter<v1::JobStatus>* writer) override {
    return serve(context, [&] {
      std::string last_sent;
      for (v1::JobStatus status = current_status(request->job());; status = current_status(status.id())) {
        if (const std::string bytes = status.SerializeAsString(); std::exchange(last_sent, bytes) != bytes)
          writer->Write(status);
        if (is_final(status.state())) return;
        if (context->IsCancelled()) throw Error("the call was cancelled");
        coordinator_.wait_until(
            [&](const Cluster& cluster) {
              return cluster.job(status.id()).record().state() != status.state();
            },
            kProgressPeriod);
      }
    });
  }

  Status ListJobs(ServerContext* context, const v1::ListRequest* /*request*/,
                  ServerWriter<v1::JobStatus>* writer) override {
    return serve(context, [&] {
      const std::vector<std::string> ids = coordinator_.read([](const Cluster& cluster) {
        std::vector<std::string> all;
        for (const auto& [sequence, job] : cluster.jobs()) all.push_back(job.id());
        return all;
      });
      for (const std::string& id : ids) {
        if (!writer->Write(current_status(id))) return;
      }
    });
  }

  Status ListNodes(ServerContext* context, const v1::ListRequest* /*request*/, v1::NodeList* list) override {
    return serve(context,
                 [&] { *list = coordinator_.read([](const Cluster& cluster) { return cluster.nodes(); }); });
  }

  Status Logs(ServerContext* context, const v1::LogsRequest* request,
              ServerWriter<v1::LogChunk>* writer) override {
    return serve(context, [&] {
      feed_logs(
          coordinator_, *request, [&](const v1::LogChunk& chunk) { writer->Write(chunk); },
          [&] { return !context->IsCancelled(); });
    });
  }

 private:
  Status serve(const ServerContext* context, const std::function<void()>& handle) {
    return guarded(*context, token_, "client.yaml", handle);
  }

  v1::JobStatus current_status(const std::string& job) {
    return coordinator_.read([&](const Cluster& cluster) { return status_of(cluster.job(job).record()); });
  }

  Coordinator& coordinator_;
  std::string token_;
};

}  // namespace

std::unique_ptr<grpc::Service> make_client_service(Coordinator& coordinator, const std::string& token) {
  return std::make_unique<ClientService>(coordinator, token);
}

}  // namespace tlcoord
