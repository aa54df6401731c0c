#include "common/base/text.h"
#include "coordinator/core/job_status.h"
#include "coordinator/core/stack_groups.h"
#include "coordinator/server/log_feed.h"
#include "coordinator/server/services.h"
#include "coordinator/server/session_calls.h"
#include "proto/errand.proto.h"
#include "proto/job.proto.h"
#include "proto/job/upload.proto.h"
#include "proto/services.grpc.pb.h"

namespace tlcoord {
namespace {

using grpc::ServerContext;
using grpc::ServerWriter;
using grpc::Status;

constexpr Milliseconds kProgressPeriod{100};
constexpr Milliseconds kWaitForPreparation{2000};
constexpr Milliseconds kWaitForConfig{5000};
constexpr Milliseconds kWaitForStacks{10'000};
constexpr int kMostStackGroups = 100;

bool matches(const v1::ListRequest& filter, const v1::JobRecord& job) {
  return (filter.owners().empty() || std::ranges::count(filter.owners(), job.owner()) > 0) &&
         (filter.states().empty() || std::ranges::count(filter.states(), job.state()) > 0);
}

class ClientService final : public v1::ClientService::Service {
 public:
  explicit ClientService(const Services& services) : services_(services) {}

  Status Drain(ServerContext* context, const v1::DrainRequest* request, v1::NodeList* list) override {
    return administer(context, list, [&](Cluster& cluster, Time now, Effects& effects) {
      cluster.drain(*request, now, effects);
    });
  }

  Status RemoveNodes(ServerContext* context, const v1::NodesRequest* request, v1::NodeList* list) override {
    return administer(context, list, [&](Cluster& cluster, Time now, Effects& effects) {
      cluster.remove_nodes(*request, now, effects);
    });
  }

  Status Check(ServerContext* context, const v1::NodesRequest* request, v1::NodeList* list) override {
    return guarded(*context, credentials_, UserRole::kAdmin, [&](const Token& /*token*/) {
      std::vector<std::string> names;
      coordinator_.change([&](Cluster& cluster, Time now, Effects& effects) {
        names = cluster.check(*request, now, effects);
      });
      const auto is_done = [&](const Cluster& cluster) { return cluster.has_checked(names); };
      while (!coordinator_.wait_until(is_done, kProgressPeriod)) require_wanted(context);
      *list = coordinator_.read([&](const Cluster& cluster) { return cluster.check_results(names); });
    });
  }

  Status Upload(ServerContext* context, grpc::ServerReader<v1::UploadChunk>* reader,
                v1::UploadReply* reply) override {
    return guarded(*context, credentials_, UserRole::kClient, [&](const Token& token) {
      v1::UploadChunk first;
      if (!reader->Read(&first)) return;
      reply->set_is_stored(services_.uploads.keep(token.name, first.digest()));
      if (reply->is_stored() || first.data().empty()) return;
      services_.uploads.store(token.name, first.digest(), [&]() -> std::optional<std::string> {
        if (!first.data().empty()) return std::exchange(*first.mutable_data(), "");
        v1::UploadChunk chunk;
        return reader->Read(&chunk) ? std::optional(chunk.data()) : std::nullopt;
      });
      reply->set_is_stored(true);
    });
  }

  Status Submit(ServerContext* context, const v1::SubmitRequest* request, v1::SubmitReply* reply) override {
    return guarded(*context, credentials_, UserRole::kClient, [&](const Token& token) {
      try {
        if (request->job().has_upload() &&
            !services_.uploads.keep(token.name, request->job().upload().digest()))
          throw JobError("upload", "the coordinator lacks the job's upload; submit it again");
        const Quotas quotas = credentials_.quotas();
        std::optional<PlanResult> planned;
        if (auto to_plan = coordinator_.read(
                [&](const Cluster& cluster) { return cluster.plan_request_for(*request, token); }))
          planned = make_plan(std::move(*to_plan));
        coordinator_.change([&](Cluster& cluster, Time now, Effects& effects) {
          cluster.set_quotas(quotas, now, effects);
          *reply = cluster.submit(*request, planned, token, now, effects);
        });
        const std::string id = reply->job();
        // Wait briefly for the prepare step, which may still refuse the job, above all for its config.json.
        const auto is_settled = [&](const Cluster& cluster) {
          return !cluster.job(id).record().errand().has_prepare() && !cluster.job(id).is_being_planned();
        };
        coordinator_.wait_until(is_settled, planned ? kWaitForPreparation : kWaitForConfig);
        const v1::Refusal refusal =
            coordinator_.read([&](const Cluster& cluster) { return cluster.job(id).record().refusal(); });
        if (!refusal.message().empty()) throw JobError(refusal.key(), "{}", refusal.message());
      } catch (const JobError& error) {
        reply->mutable_refusal()->set_key(error.key());
        reply->mutable_refusal()->set_message(printable(error.what()));
      }
    });
  }

  Status Cancel(ServerContext* context, const v1::JobRequest* request, v1::JobStatus* status) override {
    return guarded(*context, credentials_, UserRole::kClient, [&](const Token& token) {
      coordinator_.change([&](Cluster& cluster, Time now, Effects& effects) {
        cluster.cancel(request->job(), token, now, effects, request->stop_signal());
      });
      *status = current_status(token, request->job());
    });
  }

  Status Signal(ServerContext* context, const v1::SignalRequest* request, v1::JobStatus* status) override {
    return guarded(*context, credentials_, UserRole::kClient, [&](const Token& token) {
      coordinator_.change([&](Cluster& cluster, Time /*now*/, Effects& effects) {
        cluster.signal(*request, token, effects);
      });
      *status = current_status(token, request->job());
    });
  }

  Status Stacks(ServerContext* context, const v1::JobRequest* request, v1::StackReport* report) override {
    return guarded(*context, credentials_, UserRole::kClient, [&](const Token& token) {
      std::string id;
      int64_t round = 0;
      coordinator_.change([&](Cluster& cluster, Time now, Effects& effects) {
        id = cluster.job_for(token, Right::kControl, request->job()).id();
        round = cluster.ask_for_stacks(id, token, now, effects);
      });
      coordinator_.wait_until([&](const Cluster& cluster) { return cluster.job(id).has_stacks_of(round); },
                              kWaitForStacks);
      *report = coordinator_.read([&](const Cluster& cluster) { return cluster.job(id).stack_report(); });
      limit_groups(*report, kMostStackGroups);
    });
  }

  Status Exec(ServerContext* context, SessionStream* stream) override {
    return guarded(*context, credentials_, UserRole::kClient, [&](const Token& token) {
      serve_exec(services_, token, *stream, [&] { require_wanted(context); });
    });
  }

  Status Download(ServerContext* context, const v1::SessionOrders* request,
                  ServerWriter<v1::SessionData>* writer) override {
    return guarded(*context, credentials_, UserRole::kClient, [&](const Token& token) {
      serve_download(services_, token, *request, [&](const v1::SessionData& data) {
        require_wanted(context);
        writer->Write(data);
      });
    });
  }

  Status GetJob(ServerContext* context, const v1::JobRequest* request, v1::JobStatus* status) override {
    return serve(context, [&](const Token& token) { *status = current_status(token, request->job()); });
  }

  Status WatchJob(ServerContext* context, const v1::JobRequest* request,
                  ServerWriter<v1::JobStatus>* writer) override {
    return serve(context, [&](const Token& token) {
      std::string last_sent;
      for (v1::JobStatus status = current_status(token, request->job());;
           status = current_status(token, status.id())) {
        if (const std::string bytes = status.SerializeAsString(); std::exchange(last_sent, bytes) != bytes)
          writer->Write(status);
        if (is_final(status.state())) return;
        require_wanted(context);
        coordinator_.wait_until(
            [&](const Cluster& cluster) {
              return cluster.job(status.id()).record().state() != status.state();
            },
            kProgressPeriod);
      }
    });
  }

  Status ListJobs(ServerContext* context, const v1::ListRequest* request,
                  ServerWriter<v1::JobStatus>* writer) override {
    return serve(context, [&](const Token& token) {
      // One at a time, so that heartbeats get the lock in between.
      for (int64_t last = 0;;) {
        const auto status = coordinator_.read([&](const Cluster& cluster) -> std::optional<v1::JobStatus> {
          const auto next =
              std::find_if(cluster.jobs().upper_bound(last), cluster.jobs().end(),
                           [&](const auto& entry) { return matches(*request, entry.second.record()); });
          if (next == cluster.jobs().end()) return std::nullopt;
          last = next->first;
          return status_for(token, next->second);
        });
        if (!status || !writer->Write(*status)) return;
      }
    });
  }

  Status ListNodes(ServerContext* context, const v1::ListRequest* /*request*/, v1::NodeList* list) override {
    return serve(context, [&](const Token& /*token*/) {
      *list = coordinator_.read([](const Cluster& cluster) { return cluster.nodes(); });
    });
  }

  Status Logs(ServerContext* context, const v1::LogsRequest* request,
              ServerWriter<v1::LogChunk>* writer) override {
    return serve(context, [&](const Token& token) {
      feed_logs(
          coordinator_, token, *request, [&](const v1::LogChunk& chunk) { writer->Write(chunk); },
          [&] { require_wanted(context); });
    });
  }

 private:
  Status serve(const ServerContext* context, const std::function<void(const Token&)>& handle) {
    return guarded(*context, credentials_, UserRole::kReadOnly, handle);
  }

  Status administer(const ServerContext* context, v1::NodeList* list, const Coordinator::Event& event) {
    return guarded(*context, credentials_, UserRole::kAdmin, [&](const Token& /*token*/) {
      coordinator_.change(event);
      *list = coordinator_.read([](const Cluster& cluster) { return cluster.nodes(); });
    });
  }

  // Throws if the caller has gone or its token has been revoked, which ends the stream.
  void require_wanted(const ServerContext* context) {
    if (context->IsCancelled()) throw Error("the call was cancelled");
    admit(*context, credentials_, UserRole::kReadOnly);
  }

  v1::JobStatus current_status(const User& user, const std::string& job) {
    return coordinator_.read(
        [&](const Cluster& cluster) { return status_for(user, cluster.job_for(user, Right::kSee, job)); });
  }

  Services services_;
  Coordinator& coordinator_ = services_.coordinator;
  Credentials& credentials_ = services_.credentials;
};

}  // namespace

std::unique_ptr<grpc::Service> make_client_service(const Services& services) {
  return std::make_unique<ClientService>(services);
}

}  // namespace tlcoord
