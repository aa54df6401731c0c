#include "common/base/error.h"

#include <cerrno>
#include <system_error>

namespace tlcoord {

ExitStatus exit_status_for(const std::exception& error) {
  if (dynamic_cast<const InputError*>(&error) != nullptr) return kExitBadInput;
  if (dynamic_cast<const AccessError*>(&error) != nullptr) return kExitNoAccess;
  return kExitFailed;
}

std::string errno_text() { return std::generic_category().message(errno); }

void assertion_failed(const char* condition, const char* file, int line) {
  throw std::logic_error(fmt::format("internal error: {} does not hold at {}:{}", condition, file, line));
}

}  // namespace tlcoord
