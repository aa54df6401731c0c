#include "coordinator/server/services.h"

#include "common/base/text.h"

namespace tlcoord {

Token admit(const grpc::ServerContextBase& context, Credentials& credentials, UserRole role) {
  constexpr std::string_view kScheme = "Bearer ";
  const auto header = context.client_metadata().find("authorization");
  const std::string_view given = header == context.client_metadata().end()
                                     ? ""
                                     : std::string_view(header->second.data(), header->second.size());
  std::optional<Token> token =
      given.starts_with(kScheme) ? credentials.identify(given.substr(kScheme.size())) : std::nullopt;
  const bool is_for_workers = role == UserRole::kWorker;
  if (!token || (token->role == UserRole::kWorker) != is_for_workers) {
    throw AccessError(
        "this call needs a current {0} token, such as the {0}.yaml from the coordinator's state folder",
        is_for_workers ? "worker" : "client");
  }
  if (token->role != role && token->role != UserRole::kAdmin && role != UserRole::kReadOnly) {
    throw DeniedError("this needs a token with the role {}, and '{}' has the role {}; ask an administrator",
                      name_of(role), token->name, name_of(token->role));
  }
  return *token;
}

grpc::Status guarded(const grpc::ServerContextBase& context, Credentials& credentials, UserRole role,
                     const std::function<void(const Token&)>& handle) {
  try {
    handle(admit(context, credentials, role));
    return grpc::Status::OK;
  } catch (const std::exception& error) {
    return to_status(error);
  }
}

grpc::Status to_status(const std::exception& error) {
  constexpr size_t kMaxBytes = 2000;  // a status travels in a header
  if (dynamic_cast<const DeniedError*>(&error) != nullptr) return {grpc::PERMISSION_DENIED, error.what()};
  if (dynamic_cast<const AccessError*>(&error) != nullptr) return {grpc::UNAUTHENTICATED, error.what()};
  const bool is_callers_fault =
      dynamic_cast<const InputError*>(&error) != nullptr && dynamic_cast<const FileError*>(&error) == nullptr;
  return {is_callers_fault ? grpc::INVALID_ARGUMENT : grpc::INTERNAL,
          printable(std::string_view(error.what()).substr(0, kMaxBytes))};
}

}  // namespace tlcoord
