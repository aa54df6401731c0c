#include "common/output/event_files.h"

#include <algorithm>
#include <cstdint>
#include <ctime>
#include <string_view>

#include "common/base/units.h"

namespace tlcoord {
namespace {

constexpr std::string_view kPrefix = "events.out.tfevents.";
constexpr size_t kTimeDigits = 10;

std::string name_for(int64_t unix_time) {
  return fmt::format("{}{:0{}}.tlcoord", kPrefix, unix_time, kTimeDigits);
}

int64_t time_in(const std::string& name) {
  return name.starts_with(kPrefix) ? parse_integer(name.substr(kPrefix.size(), kTimeDigits)).value_or(0) : 0;
}

}  // namespace

std::vector<std::string> list_event_files(const fs::path& folder) {
  std::vector<std::string> names = list_folder(folder);
  std::erase_if(names, [](const std::string& name) { return name != name_for(time_in(name)); });
  return names;
}

std::string next_event_file(const fs::path& folder) {
  const std::vector<std::string> names = list_event_files(folder);
  return name_for(std::max<int64_t>(std::time(nullptr), names.empty() ? 0 : time_in(names.back()) + 1));
}

}  // namespace tlcoord
