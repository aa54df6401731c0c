#include "tests/support/scratch.h"

namespace tlcoord::test {

fs::path source_path(const std::string& relative) { return fs::path(TL_SOURCE_DIR) / relative; }

}  // namespace tlcoord::test
