#include "coordinator/server/server.h"

#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "common/base/host.h"
#include "common/base/log.h"
#include "common/rpc/channel.h"
#include "coordinator/server/acceptor.h"
#include "coordinator/server/rest.h"
#include "coordinator/server/services.h"

namespace tlcoord {
namespace {

constexpr int kHandshakeTimeoutMs = 10'000;
constexpr int kSecondsBetweenTidying = 600;
constexpr Milliseconds kKeepUnusedUploads = std::chrono::days(1);

}  // namespace

struct Server::Parts {
  explicit Parts(const ServerOptions& options)
      : lock(lock_state_folder(options.state_dir, "coordinator")),
        acceptor(options.listen),
        coordinator(options.state_dir, options.heartbeats, options.keeping),
        credentials(options.state_dir),
        uploads(options.state_dir / "uploads", coordinator),
        workers(make_worker_service({coordinator, credentials, uploads, switchboard})),
        clients(make_client_service({coordinator, credentials, uploads, switchboard})) {}

  // `tlcoord token` changes them from another process.
  void follow_quotas() {
    const Quotas quotas = credentials.quotas();
    coordinator.change(
        [&](Cluster& cluster, Time now, Effects& effects) { cluster.set_quotas(quotas, now, effects); });
  }

  void keep_house(const std::stop_token& stop) {
    for (int64_t second = 0; rest(std::chrono::seconds(1), stop); ++second) {
      const bool is_time_to_tidy = second % kSecondsBetweenTidying == 0;
      try {
        follow_quotas();
        if (is_time_to_tidy) uploads.tidy(kKeepUnusedUploads);
      } catch (const Error& error) {
        if (is_time_to_tidy) log::warning("{}", error.what());
      }
    }
  }

  File lock;
  std::optional<Acceptor> acceptor;
  Coordinator coordinator;  // frees space on a full disk, so it comes before all else that writes
  Credentials credentials;
  UploadStore uploads;
  Switchboard switchboard{coordinator};
  std::unique_ptr<grpc::Service> workers;
  std::unique_ptr<grpc::Service> clients;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> entrance;
  std::unique_ptr<grpc::Server> server;
  std::jthread housekeeper;
};

Server::Server(const ServerOptions& options)
    : parts_(std::make_unique<Parts>(options)),
      address_{is_wildcard(options.listen.host) ? host_name() : options.listen.host,
               parts_->acceptor->port()} {
  silence_grpc();
  raise_descriptor_limit();
  const Certificate own = make_server_certificate(parts_->credentials.authority(), address_.host);
  grpc::SslServerCredentialsOptions tls;
  tls.pem_key_cert_pairs.push_back({own.private_key, own.certificate});

  grpc::EnableDefaultHealthCheckService(true);
  grpc::ServerBuilder builder;
  parts_->entrance = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      grpc::SslServerCredentials(tls));
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kHandshakeTimeoutMs);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 3 * kKeepaliveMs);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, kKeepaliveMs / 2);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.RegisterService(parts_->workers.get());
  builder.RegisterService(parts_->clients.get());
  parts_->server = builder.BuildAndStart();
  if (!parts_->server) throw Error("gRPC cannot start");
  parts_->credentials.publish(address_);
  parts_->follow_quotas();
  parts_->housekeeper = std::jthread(std::bind_front(&Parts::keep_house, parts_.get()));
  parts_->acceptor->start([this](int listener, int connection) {
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters parameters{listener, connection};
    parts_->entrance->HandleNewConnection(&parameters);
  });
}

Coordinator& Server::coordinator() { return parts_->coordinator; }
Credentials& Server::credentials() { return parts_->credentials; }

Server::~Server() {
  parts_->acceptor.reset();
  parts_->server->Shutdown(std::chrono::system_clock::now());  // workers' streams never end by themselves
}

}  // namespace tlcoord
