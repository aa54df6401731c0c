#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include <memory>
#include <optional>

#include "common/base/time.h"
#include "common/rpc/access_file.h"

namespace tlcoord {

inline constexpr int kMaxMessageBytes = 64 << 20;
inline constexpr int kKeepaliveMs = 10'000;

// gRPC logs each failed handshake; we report errors once ourselves. GRPC_VERBOSITY brings its lines back.
void silence_grpc();

std::shared_ptr<grpc::Channel> open_channel(const Access& access);

// The context of one call, with the token.
std::unique_ptr<grpc::ClientContext> call_context(const Access& access, std::optional<Milliseconds> timeout);

// Whether the token or the certificate was refused, which waiting does not cure.
bool is_credential_failure(const grpc::Status& status);

// What went wrong in reaching the coordinator, and what to do.
std::string describe_access_failure(const grpc::Status& status, const Access& access);

}  // namespace tlcoord
