#pragma once

#include "common/data/data_files.h"

namespace tlcoord {

// The integer type of a file of token ids that has no header, going by its bytes. Refuses one that could as
// well be something else: bytes, big-endian ids or floats.
FileFormat detect_bare_tokens(const File& file, int vocabulary);

}  // namespace tlcoord
