#include "common/rpc/channel.h"

#include <grpc/support/log.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <cstdlib>

namespace tlcoord {
namespace {

bool is_certificate_failure(const grpc::Status& status) {
  return status.error_code() == grpc::UNAVAILABLE &&
         status.error_message().find("Ssl handshake failed") != std::string::npos;
}

}  // namespace

void silence_grpc() {
  if (std::getenv("GRPC_VERBOSITY") == nullptr) gpr_set_log_function([](gpr_log_func_args*) {});
}

std::shared_ptr<grpc::Channel> open_channel(const Access& access) {
  silence_grpc();
  grpc::ChannelArguments arguments;
  arguments.SetSslTargetNameOverride(kServerName);
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // A worker must be back well within the heartbeat timeout of a coordinator that has restarted.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 250);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  return grpc::CreateCustomChannel("dns:///" + access.address.to_string(),
                                   grpc::SslCredentials({.pem_root_certs = access.ca}), arguments);
}

std::unique_ptr<grpc::ClientContext> call_context(const Access& access, std::optional<Milliseconds> timeout) {
  auto context = std::make_unique<grpc::ClientContext>();
  context->AddMetadata("authorization", "Bearer " + access.token);
  if (timeout) context->set_deadline(std::chrono::system_clock::now() + *timeout);
  return context;
}

bool is_credential_failure(const grpc::Status& status) {
  return status.error_code() == grpc::UNAUTHENTICATED || is_certificate_failure(status);
}

std::string describe_access_failure(const grpc::Status& status, const Access& access) {
  const std::string address = access.address.to_string();
  const std::string file = access.source.string();
  if (status.error_code() == grpc::UNAUTHENTICATED) {
    return fmt::format("the coordinator at {} refused the token in {}; {}", address, file,
                       status.error_message());
  }
  if (is_certificate_failure(status)) {
    return fmt::format(
        "the server at {} has no certificate from the ca in {}; copy that file again from the coordinator's "
        "state folder",
        address, file);
  }
  const std::string message = status.ok() ? "it ended the stream" : status.error_message();
  const size_t last_clause = message.rfind(": ");
  return fmt::format(
      "cannot reach the coordinator at {} ({}); check that 'tlcoord serve' is running, and the address in {}",
      address, message.substr(last_clause == std::string::npos ? 0 : last_clause + 2), file);
}

}  // namespace tlcoord
