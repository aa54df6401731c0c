#include "common/rpc/resolver.h"

#include <cstdlib>

namespace tlcoord {
namespace {

constexpr const char* kVariable = "GRPC_DNS_RESOLVER";

bool is_our_choice = false;

}  // namespace

void use_system_resolver() {
  is_our_choice = std::getenv(kVariable) == nullptr;
  setenv(kVariable, "native", 0);
}

void forget_resolver_choice(Environment& environment) {
  if (is_our_choice) environment.erase(kVariable);
}

}  // namespace tlcoord
