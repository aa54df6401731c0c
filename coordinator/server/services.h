#pragma once

#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_context.h>

#include <functional>
#include <memory>
#include <string>

#include "coordinator/server/coordinator.h"

namespace tlcoord {

std::unique_ptr<grpc::Service> make_worker_service(Coordinator& coordinator, const std::string& token);
std::unique_ptr<grpc::Service> make_client_service(Coordinator& coordinator, const std::string& token);

// Runs `handle` if the call bears `token`, and turns what it throws into a status. `file` is where a
// caller gets the token.
grpc::Status guarded(const grpc::ServerContextBase& context, const std::string& token, const char* file,
                     const std::function<void()>& handle);

grpc::Status to_status(const std::exception& error);

}  // namespace tlcoord
