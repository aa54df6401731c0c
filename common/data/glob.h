#pragma once

#include "common/base/files.h"

namespace tlcoord {

// What a shell's pattern matches, with `**` for any number of folders, and none. Hidden names match only if
// the pattern spells their dot. A folder that exists means itself, even with [ or * in its name. Throws if a
// folder cannot be listed, rather than leave its files out.
std::vector<std::string> match_glob(const fs::path& pattern);

}  // namespace tlcoord
