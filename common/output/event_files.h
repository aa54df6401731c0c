#pragma once

// The names of tlcoord's TensorBoard event files. Other programs may write their own to the same folder.

#include <string>
#include <vector>

#include "common/base/files.h"

namespace tlcoord {

// The oldest first, which is the order that TensorBoard reads them in.
std::vector<std::string> list_event_files(const fs::path& folder);

// A name that sorts after those, even if they were made within this second or by another node's clock.
std::string next_event_file(const fs::path& folder);

}  // namespace tlcoord
