#include "tests/support/scratch.h"

namespace tlcoord::test {

fs::path source_path(const std::string& relative) { return fs::path(TL_SOURCE_DIR) / relative; }

int64_t setting(const char* name, int64_t fallback) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoll(text) : fallback;
}

}  // namespace tlcoord::test
