#pragma once

#include <functional>
#include <string>

namespace tlcoord {

// Tells the user something that is no error.
using Notify = std::function<void(const std::string& notice)>;

}  // namespace tlcoord
