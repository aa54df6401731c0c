#pragma once

#include <map>
#include <string>
#include <string_view>

#include "common/base/files.h"

namespace tlcoord::test {

// Gives the bytes to the reader of that name under inputs/, and says whether it took them. An InputError is
// the only way to refuse.
bool feed(const std::string& reader, std::string_view bytes);

using Readers = std::map<std::string, void (*)(std::string_view bytes)>;
Readers readers_of_user_input();    // what users write, download or type
Readers readers_of_stored_state();  // what tlcoord wrote earlier, and may have been damaged or edited since

// Writes a file in the reader's scratch folder, and returns its path.
fs::path write_input(const char* name, std::string_view bytes);

}  // namespace tlcoord::test
