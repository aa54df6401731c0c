#pragma once

#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_context.h>

#include <functional>
#include <memory>
#include <string>

#include "coordinator/server/coordinator.h"
#include "coordinator/server/credentials.h"
#include "coordinator/server/switchboard.h"
#include "coordinator/server/upload_store.h"

namespace tlcoord {

// What the calls of both services work with.
struct Services {
  Coordinator& coordinator;
  Credentials& credentials;
  UploadStore& uploads;
  Switchboard& switchboard;
};

std::unique_ptr<grpc::Service> make_worker_service(const Services& services);
std::unique_ptr<grpc::Service> make_client_service(const Services& services);

// The call's token. Throws an AccessError unless it may make calls of this role. An administrator may also
// make a client's calls, and a client read-only ones.
Token admit(const grpc::ServerContextBase& context, Credentials& credentials, UserRole role);

// Runs `handle` if the call is admitted, and turns what it throws into a status.
grpc::Status guarded(const grpc::ServerContextBase& context, Credentials& credentials, UserRole role,
                     const std::function<void(const Token&)>& handle);

grpc::Status to_status(const std::exception& error);

}  // namespace tlcoord
