#include "worker/engine/data/data_files.h"

#include <glob.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "common/base/text.h"

namespace tlcoord {
namespace {

using namespace std::string_view_literals;

constexpr size_t kMaxFiles = 20'000;  // each takes a mapping, and Linux allows 65,530
constexpr int64_t kProbeBytes = 4096;

// The job file's folder is part of the pattern, and a folder that exists means itself even with [ or * in its
// name.
std::string escape_existing_folders(const fs::path& pattern) {
  fs::path existing = pattern.parent_path();
  while (!path_exists(existing) && existing.has_relative_path()) existing = existing.parent_path();
  std::string escaped;
  for (const char c : existing.native()) {
    if ("\\*?["sv.find(c) != std::string_view::npos) escaped += '\\';
    escaped += c;
  }
  return escaped + pattern.native().substr(existing.native().size());
}

std::vector<std::string> matches_of(const std::string& pattern) {
  glob_t found{};
  glob(escape_existing_folders(pattern).c_str(), GLOB_NOSORT, nullptr, &found);
  std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  std::sort(paths.begin(), paths.end());
  return paths;
}

void refuse_containers(const fs::path& path, std::string_view start) {
  constexpr auto kSignatures = std::to_array<std::pair<std::string_view, const char*>>(
      {{"\x1F\x8B\x08", "compressed with gzip; unpack it"},
       {"\x28\xB5\x2F\xFD", "compressed with zstd; unpack it"},
       {"\xFD"
        "7zXZ",
        "compressed with xz; unpack it"},
       {"PK\x03\x04", "a zip archive; unpack it"},
       {"PAR1\x15", "Parquet; write its text to a plain file"},
       {"\x93NUMPY", "a NumPy file; write the bare tokens with tofile()"},
       {"\x88\xD8\x34\x01",
        "in llm.c's format, which is not supported in this release; cut off its first 1024 bytes"},
       {"\xA1\xD9\x34\x01",
        "in llm.c's format, which is not supported in this release; cut off its first 1024 bytes"},
       {"version https://git-lfs", "a Git LFS pointer; run 'git lfs pull'"}});
  for (const auto& [signature, what] : kSignatures) {
    if (start.starts_with(signature)) throw InputError("{} is {}", path.string(), what);
  }
}

// Read as uint32, pairs of uint16 ids would almost all lie far above any vocabulary.
bool holds_uint32_ids(std::string_view start, int vocabulary) {
  for (size_t at = 0; at + 4 <= start.size(); at += 4) {
    uint32_t id = 0;
    std::memcpy(&id, &start[at], sizeof id);
    if (id >= std::max<uint32_t>(vocabulary, 1 << 16)) return false;
  }
  return true;
}

}  // namespace

std::vector<fs::path> expand_data_paths(std::string_view key, const std::vector<std::string>& patterns) {
  std::vector<fs::path> paths;
  for (const std::string& pattern : patterns) {
    const std::vector<std::string> matches =
        path_exists(pattern) ? std::vector{pattern} : matches_of(pattern);
    if (matches.empty())
      throw InputError("{}: no file matches {}; the data must be at this path on every node", key, pattern);
    for (const std::string& match : matches) {
      if (fs::is_directory(match))
        throw InputError("{}: {} is a folder; name its files, as in {}/*.txt", key, match, match);
      paths.emplace_back(match);
    }
    if (paths.size() > kMaxFiles)
      throw InputError("{} names over {} files; join them into fewer", key, kMaxFiles);
  }
  return paths;
}

v1::DataFormat detect_format(const fs::path& path, v1::DataFormat stated, int vocabulary) {
  const std::string start = File::open_to_read(path).read_at(0, kProbeBytes);
  refuse_containers(path, start);
  const std::string extension = to_lower(path.extension().string());
  if (stated == v1::DATA_FORMAT_AUTO) {
    if (extension == ".jsonl" || extension == ".ndjson") {
      throw InputError(
          "{}: the jsonl format is not supported in this release; write the texts to a plain file",
          path.string());
    }
    if (extension == ".u16" || extension == ".uint16") return v1::DATA_FORMAT_UINT16;
    if (extension == ".u32" || extension == ".uint32") return v1::DATA_FORMAT_UINT32;
    if (extension == ".bin")
      return holds_uint32_ids(start, vocabulary) ? v1::DATA_FORMAT_UINT32 : v1::DATA_FORMAT_UINT16;
  } else if (stated != v1::DATA_FORMAT_TEXT) {
    return stated;
  }
  if (has_utf16_mark(start))
    throw InputError("{} is UTF-16; save it as UTF-8, for example with 'iconv -f utf-16 -t utf-8'",
                     path.string());
  if (stated == v1::DATA_FORMAT_AUTO && start.find('\0') != std::string::npos) {
    throw InputError(
        "{} is not text; set data.format to uint16 or uint32 if it holds tokens, or to text to read it "
        "anyway",
        path.string());
  }
  return v1::DATA_FORMAT_TEXT;
}

}  // namespace tlcoord
