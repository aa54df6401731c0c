#include "coordinator/server/services.h"

#include "common/base/text.h"

namespace tlcoord {

std::optional<Token> admit(const grpc::ServerContextBase& context, Credentials& credentials,
                           Token::Role role) {
  constexpr std::string_view kScheme = "Bearer ";
  const auto header = context.client_metadata().find("authorization");
  const std::string_view given = header == context.client_metadata().end()
                                     ? ""
                                     : std::string_view(header->second.data(), header->second.size());
  std::optional<Token> token =
      given.starts_with(kScheme) ? credentials.identify(given.substr(kScheme.size())) : std::nullopt;
  const bool opens = token && (token->role == role ||
                               (token->role == Token::Role::kClient && role == Token::Role::kReadOnly));
  return opens ? token : std::nullopt;
}

grpc::Status guarded(const grpc::ServerContextBase& context, Credentials& credentials, Token::Role role,
                     const std::function<void(const Token&)>& handle) {
  try {
    const std::optional<Token> token = admit(context, credentials, role);
    if (!token) {
      const char* kind = role == Token::Role::kWorker ? "worker" : "client";
      return {
          grpc::UNAUTHENTICATED,
          fmt::format(
              "this call needs a current {0} token, such as the {0}.yaml from the coordinator's state folder",
              kind)};
    }
    handle(*token);
    return grpc::Status::OK;
  } catch (const std::exception& error) {
    return to_status(error);
  }
}

grpc::Status to_status(const std::exception& error) {
  constexpr size_t kMaxBytes = 2000;  // a status travels in a header
  if (dynamic_cast<const AccessError*>(&error) != nullptr) return {grpc::UNAUTHENTICATED, error.what()};
  const bool is_callers_fault =
      dynamic_cast<const InputError*>(&error) != nullptr && dynamic_cast<const FileError*>(&error) == nullptr;
  return {is_callers_fault ? grpc::INVALID_ARGUMENT : grpc::INTERNAL,
          printable(std::string_view(error.what()).substr(0, kMaxBytes))};
}

}  // namespace tlcoord
