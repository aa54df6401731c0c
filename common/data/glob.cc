#include "common/data/glob.h"

#include <fnmatch.h>

#include <span>

namespace tlcoord {
namespace {

void match_under(const fs::path& folder, std::span<const fs::path> parts, std::vector<std::string>& matches) {
  if (parts.empty()) return matches.push_back(folder);
  const fs::path& part = parts.front();
  const bool is_plain = part.native().find_first_of("*?[\\") == std::string::npos;
  if ((is_plain || parts.size() > 1) && path_exists(folder / part))
    return match_under(folder / part, parts.subspan(1), matches);
  if (is_plain) return;

  const bool is_recursive = part == "**";
  if (is_recursive && parts.size() > 1) match_under(folder, parts.subspan(1), matches);
  for (const std::string& name : list_folder(folder.empty() ? "." : folder)) {
    if (fnmatch(part.c_str(), name.c_str(), FNM_PERIOD) != 0) continue;
    const fs::path path = folder / name;
    if (!is_recursive) {
      match_under(path, parts.subspan(1), matches);
    } else if (!fs::is_directory(path)) {
      if (parts.size() == 1) matches.push_back(path);
    } else if (!is_within(fs::canonical(folder.empty() ? "." : folder),
                          fs::canonical(path))) {  // else a loop
      match_under(path, parts, matches);
    }
  }
}

}  // namespace

std::vector<std::string> match_glob(const fs::path& pattern) {
  std::vector<std::string> matches;
  match_under("", std::vector<fs::path>(pattern.begin(), pattern.end()), matches);
  return matches;
}

}  // namespace tlcoord
