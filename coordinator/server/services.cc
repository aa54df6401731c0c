#include "coordinator/server/services.h"

#include <openssl/crypto.h>

#include "common/base/text.h"

namespace tlcoord {

grpc::Status guarded(const grpc::ServerContextBase& context, const std::string& token, const char* file,
                     const std::function<void()>& handle) {
  const std::string expected = "Bearer " + token;
  const auto given = context.client_metadata().find("authorization");
  if (given == context.client_metadata().end() || given->second.size() != expected.size() ||
      CRYPTO_memcmp(given->second.data(), expected.data(), expected.size()) != 0) {
    return {grpc::UNAUTHENTICATED,
            fmt::format("this call needs the {} from the coordinator's state folder", file)};
  }
  try {
    handle();
    return grpc::Status::OK;
  } catch (const std::exception& error) {
    return to_status(error);
  }
}

grpc::Status to_status(const std::exception& error) {
  constexpr size_t kMaxBytes = 2000;  // a status travels in a header
  const bool is_callers_fault =
      dynamic_cast<const InputError*>(&error) != nullptr && dynamic_cast<const FileError*>(&error) == nullptr;
  return {is_callers_fault ? grpc::INVALID_ARGUMENT : grpc::INTERNAL,
          printable(std::string_view(error.what()).substr(0, kMaxBytes))};
}

}  // namespace tlcoord
