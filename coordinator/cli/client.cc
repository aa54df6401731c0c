#include "coordinator/cli/client.h"

#include <atomic>
#include <map>
#include <thread>

#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/rpc/channel.h"
#include "proto/job.proto.h"
#include "proto/job/data.proto.h"
#include "proto/services.grpc.pb.h"

namespace tlcoord {
namespace {

constexpr Milliseconds kFirstCallTimeout{10'000};
constexpr Milliseconds kCallTimeout{60'000};
constexpr Milliseconds kOutageLimit{60'000};
constexpr Milliseconds kRetryPeriod{100};
constexpr size_t kUploadChunkBytes = 1 << 20;

v1::JobRequest request_for(const std::string& job) {
  if (find_invalid_utf8(job) != std::string::npos) throw InputError("there is no job '{}'", printable(job));
  v1::JobRequest request;
  request.set_job(job);
  return request;
}

bool is_outage(const grpc::Status& status) {
  const grpc::StatusCode code = status.error_code();
  return code == grpc::UNAVAILABLE || code == grpc::DEADLINE_EXCEEDED || code == grpc::CANCELLED;
}

// For any failure but an outage or bad credentials.
void throw_if_refused(const grpc::Status& status) {
  if (status.error_code() == grpc::INVALID_ARGUMENT) throw InputError("{}", status.error_message());
  if (status.error_code() == grpc::PERMISSION_DENIED) throw DeniedError("{}", status.error_message());
  if (!status.ok() && !is_outage(status) && !is_credential_failure(status))
    throw Error("the coordinator failed: {}", status.error_message());
}

v1::NodesRequest request_for(const std::vector<std::string>& nodes) {
  v1::NodesRequest request;
  for (const std::string& node : nodes) request.add_nodes(printable(node));
  return request;
}

template <typename Message, typename Handle>
grpc::Status read_all(std::unique_ptr<grpc::ClientReader<Message>> reader, Handle handle) {
  for (Message message; reader->Read(&message);) handle(message);
  return reader->Finish();
}

}  // namespace

struct Client::Connection {
  Access access;
  std::shared_ptr<grpc::Channel> channel = open_channel(access);
  std::unique_ptr<v1::ClientService::Stub> stub = v1::ClientService::NewStub(channel);
  std::atomic<bool> has_answered = false;
  std::function<void()> on_outage;
  std::atomic<bool> is_in_outage = false;

  // Every call is safe to repeat.
  void call(const std::function<grpc::Status(grpc::ClientContext*)>& attempt, bool is_endless = false) {
    while (true) {
      const Milliseconds timeout = has_answered ? kCallTimeout : kFirstCallTimeout;
      const auto context = call_context(access, is_endless ? std::nullopt : std::optional(timeout));
      const grpc::Status status = attempt(context.get());
      if (status.ok()) break;
      throw_if_refused(status);
      if (on_outage && !is_credential_failure(status)) {
        wait_out_outage();
      } else if (!has_answered || is_credential_failure(status) ||
                 status.error_code() == grpc::DEADLINE_EXCEEDED || !comes_back()) {
        throw AccessError("{}", describe_access_failure(status, access));
      }
    }
    has_answered = true;
  }

  void finish_session(const grpc::Status& status, const v1::SessionEnd& end) const {
    if (end.exit_code() == kExitBadInput && !end.error().empty()) throw InputError("{}", end.error());
    if (!end.error().empty()) throw Error("{}", end.error());
    throw_if_refused(status);
    if (!status.ok()) throw AccessError("{}", describe_access_failure(status, access));
  }

  void wait_out_outage() {
    if (!is_in_outage.exchange(true)) on_outage();
    while (!comes_back()) {
    }
    is_in_outage = false;
  }

  bool comes_back() const {
    std::this_thread::sleep_for(kRetryPeriod);
    return channel->WaitForConnected(std::chrono::system_clock::now() + kOutageLimit);
  }
};

Client::Client(Access access) : connection_(new Connection{std::move(access)}) {}

Client::~Client() = default;

void Client::outlast_outages(std::function<void()> on_outage) {
  connection_->on_outage = std::move(on_outage);
}

v1::SubmitReply Client::submit(const v1::Job& job, bool wait_for_workers, const v1::Launch& launch) {
  // A first call fails at once if the coordinator is down. After that, the submission can be retried safely,
  // since its request id stays the same.
  if (!connection_->has_answered) nodes();
  v1::SubmitRequest request;
  request.set_request_id(random_hex(2));
  request.set_wait_for_workers(wait_for_workers);
  *request.mutable_job() = job;
  *request.mutable_launch() = launch;
  v1::SubmitReply reply;
  connection_->call(
      [&](grpc::ClientContext* context) { return connection_->stub->Submit(context, request, &reply); });
  if (reply.has_refusal()) throw JobError(reply.refusal().key(), "{}", reply.refusal().message());
  return reply;
}

v1::JobStatus Client::signal(const std::string& job, int signal) {
  v1::JobStatus latest = status(job);
  v1::SignalRequest request;
  request.set_job(latest.id());
  request.set_signal(signal);
  request.set_request_id(random_hex(2));
  connection_->call(
      [&](grpc::ClientContext* context) { return connection_->stub->Signal(context, request, &latest); });
  return latest;
}

void Client::drain(const std::string& node, bool drained, bool is_forced, const std::string& reason) {
  v1::DrainRequest request;
  request.set_node(printable(node));
  request.set_drained(drained);
  request.set_is_forced(is_forced);
  request.set_reason(printable(reason));
  v1::NodeList list;
  connection_->call(
      [&](grpc::ClientContext* context) { return connection_->stub->Drain(context, request, &list); });
}

v1::NodeList Client::check(const std::vector<std::string>& nodes) {
  if (!connection_->has_answered) this->nodes();
  v1::NodeList list;
  connection_->call(
      [&](grpc::ClientContext* context) {
        return connection_->stub->Check(context, request_for(nodes), &list);
      },
      true);
  return list;
}

void Client::remove_nodes(const std::vector<std::string>& nodes) {
  v1::NodeList list;
  connection_->call([&](grpc::ClientContext* context) {
    return connection_->stub->RemoveNodes(context, request_for(nodes), &list);
  });
}

bool Client::upload(const std::string& digest, std::string_view archive) {
  v1::UploadReply reply;
  const auto send = [&](std::string_view rest, grpc::ClientContext* context) {
    const auto writer = connection_->stub->Upload(context, &reply);
    v1::UploadChunk chunk;
    chunk.set_digest(digest);
    do {
      chunk.set_data(std::string(rest.substr(0, kUploadChunkBytes)));
      rest.remove_prefix(chunk.data().size());
    } while (writer->Write(chunk) && !rest.empty());
    writer->WritesDone();
    return writer->Finish();
  };
  connection_->call(std::bind_front(send, ""));
  if (reply.is_stored()) return false;
  connection_->call(std::bind_front(send, archive), true);
  return true;
}

int Client::exec(const v1::SessionOrders& orders,
                 const std::function<void(const Send&, const std::stop_token&)>& feed, const Take& take) {
  const auto context = call_context(connection_->access, std::nullopt);
  const auto stream = connection_->stub->Exec(context.get());
  v1::SessionData data;
  *data.mutable_start() = orders;
  stream->Write(data);
  const Send send = [&](const v1::SessionData& input) { return stream->Write(input); };
  std::jthread feeder([&](const std::stop_token& stop) { feed(send, stop); });
  try {
    while (!data.has_end() && stream->Read(&data)) take(data);
  } catch (const Error&) {
    context->TryCancel();
    throw;
  }
  // The feeder may be held up by input that the command never read.
  if (data.has_end()) context->TryCancel();
  feeder = {};
  const grpc::Status status = stream->Finish();
  connection_->finish_session(data.has_end() ? grpc::Status::OK : status, data.end());
  if (!data.has_end()) throw Error("the session was cut off");
  return data.end().exit_code();
}

void Client::download(const v1::SessionOrders& orders, const Take& take) {
  const auto context = call_context(connection_->access, std::nullopt);
  v1::SessionEnd end;
  const grpc::Status status =
      read_all(connection_->stub->Download(context.get(), orders), [&](const v1::SessionData& data) {
        if (data.has_end()) end = data.end();
        take(data);
      });
  connection_->finish_session(status, end);
}

v1::JobStatus Client::cancel(const std::string& job, int stop_signal) {
  v1::JobRequest request = request_for(job);
  request.set_stop_signal(stop_signal);
  v1::JobStatus status;
  connection_->call(
      [&](grpc::ClientContext* context) { return connection_->stub->Cancel(context, request, &status); });
  return status;
}

v1::StackReport Client::stacks(const std::string& job) {
  v1::StackReport report;
  connection_->call([&](grpc::ClientContext* context) {
    return connection_->stub->Stacks(context, request_for(job), &report);
  });
  return report;
}

v1::JobStatus Client::status(const std::string& job) {
  v1::JobStatus status;
  connection_->call([&](grpc::ClientContext* context) {
    return connection_->stub->GetJob(context, request_for(job), &status);
  });
  return status;
}

v1::JobStatus Client::watch(const std::string& job,
                            const std::function<void(const v1::JobStatus&)>& on_change) {
  v1::JobStatus latest = status(job);
  connection_->call(
      [&](grpc::ClientContext* context) {
        return read_all(connection_->stub->WatchJob(context, request_for(latest.id())),
                        [&](const v1::JobStatus& status) { on_change(latest = status); });
      },
      true);
  return latest;
}

std::vector<v1::JobStatus> Client::jobs(const v1::ListRequest& filter) {
  std::vector<v1::JobStatus> all;
  connection_->call([&](grpc::ClientContext* context) {
    all.clear();
    return read_all(connection_->stub->ListJobs(context, filter),
                    [&](const v1::JobStatus& status) { all.push_back(status); });
  });
  return all;
}

v1::NodeList Client::nodes() {
  v1::NodeList list;
  connection_->call(
      [&](grpc::ClientContext* context) { return connection_->stub->ListNodes(context, {}, &list); });
  return list;
}

void Client::logs(v1::LogsRequest request,
                  const std::function<void(const v1::LogChunk&, bool after_gap)>& on_chunk) {
  request.set_job(status(request.job()).id());
  std::map<std::tuple<int, int, bool>, int64_t> delivered;  // a repeated call starts from the beginning
  connection_->call(
      [&](grpc::ClientContext* context) {
        return read_all(connection_->stub->Logs(context, request), [&](v1::LogChunk& chunk) {
          int64_t& seen = delivered[{chunk.attempt().number(), chunk.rank(), chunk.is_stderr()}];
          if (chunk.starts_tail() && seen == 0) seen = chunk.offset();
          const int64_t end = chunk.offset() + std::ssize(chunk.data());
          chunk.mutable_data()->erase(0, std::max<int64_t>(0, seen - chunk.offset()));
          on_chunk(chunk, chunk.offset() > seen);
          seen = std::max(seen, end);
        });
      },
      true);
}

}  // namespace tlcoord
