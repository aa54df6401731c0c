#include "common/data/data_files.h"

#include <algorithm>
#include <array>
#include <optional>

#include "common/base/text.h"
#include "common/data/bare_tokens.h"
#include "common/data/file_stream.h"
#include "common/data/glob.h"
#include "common/data/json_lines.h"
#include "common/data/token_formats.h"
#include "proto/job/data.proto.h"

namespace tlcoord {
namespace {

using namespace std::string_view_literals;

constexpr int64_t kProbeBytes = 4096;

void refuse_containers(const fs::path& path, std::string_view start) {
  constexpr auto kSignatures = std::to_array<std::pair<std::string_view, const char*>>(
      {{"BZh91AY&SY", "compressed with bzip2; unpack it, or use gzip or zstd"},
       {"\xFD"
        "7zXZ",
        "compressed with xz; unpack it, or use gzip or zstd"},
       {"PK\x03\x04", "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV"},
       {"\x93NUMPY", "a NumPy file; write the bare tokens with tofile()"},
       {"version https://git-lfs", "a Git LFS pointer; run 'git lfs pull'"}});
  for (const auto& [signature, what] : kSignatures) {
    if (start.starts_with(signature)) throw InputError("{} is {}", path.string(), what);
  }
}

// Trained on as text, their commas, quotes and braces would be learnt.
void refuse_structured(const fs::path& path, const std::string& extension, std::string_view start) {
  constexpr std::array kExtensions = {".arrow", ".feather", ".xml", ".yaml", ".yml"};
  if (start.starts_with(kByteOrderMark)) start.remove_prefix(kByteOrderMark.size());
  start = trim(start);
  if (start.starts_with('[')) start = trim(start.substr(1));
  const bool is_json = start.starts_with('{') && trim(start.substr(1)).starts_with('"');
  if (!is_json && std::ranges::count(kExtensions, extension) == 0) return;
  throw InputError("{} holds records, not plain text; {}, or set data.format to text to train on it as it is",
                   path.string(), is_json ? "set data.format to json" : "write them to a JSONL file");
}

// Megatron's users name the pair by what the two names share, and a glob may match both.
std::vector<std::string> files_named_by(const std::string& pattern) {
  if (!path_exists(pattern) && has_megatron_index(pattern + ".bin")) return {pattern + ".bin"};
  std::vector<std::string> files = path_exists(pattern) ? std::vector{pattern} : match_glob(pattern);
  for (std::string& file : files) {
    if (file.ends_with(".idx") && has_megatron_index(file)) file = fs::path(file).replace_extension(".bin");
  }
  std::sort(files.begin(), files.end());
  files.erase(std::unique(files.begin(), files.end()), files.end());
  return files;
}

// A header is not to be read as tokens or text.
std::optional<FileFormat> format_by_header(const fs::path& path, std::string_view start,
                                           v1::DataFormat stated) {
  const bool is_auto = stated == v1::DATA_FORMAT_AUTO;
  // Before the others, since its .bin has no header and could start with anything.
  if (stated == v1::DATA_FORMAT_MEGATRON ||
      (is_auto && path.extension() == ".bin" && has_megatron_index(path)))
    return FileFormat::kMegatron;
  if (has_prepared_header(start)) {
    if (is_auto) return FileFormat::kPrepared;
    throw InputError("{} was written by 'tlcoord tokenize'; set data.format to auto", path.string());
  }
  if (stated == v1::DATA_FORMAT_LLMC || (is_auto && has_llmc_header(start))) return FileFormat::kLlmc;
  if (has_llmc_header(start))
    throw InputError("{} is in llm.c's format; set data.format to auto or llmc", path.string());
  return std::nullopt;
}

std::optional<FileFormat> format_of_records(v1::DataFormat stated, const std::string& extension) {
  if (stated == v1::DATA_FORMAT_JSONL || extension == ".jsonl" || extension == ".ndjson")
    return FileFormat::kJsonl;
  if (stated == v1::DATA_FORMAT_JSON || extension == ".json") return FileFormat::kJson;
  if (stated == v1::DATA_FORMAT_CSV || extension == ".csv" || extension == ".tsv") return FileFormat::kCsv;
  return std::nullopt;
}

bool is_parquet(const fs::path& path, std::string_view start, v1::DataFormat stated) {
  const bool has_signature = start.starts_with("PAR1\x15");
  if (stated != v1::DATA_FORMAT_AUTO && stated != v1::DATA_FORMAT_PARQUET) {
    if (has_signature) throw InputError("{} is Parquet; set data.format to auto or parquet", path.string());
    return false;
  }
  if (stated == v1::DATA_FORMAT_AUTO && to_lower(path.extension().string()) != ".parquet")
    return has_signature;
  if (start.starts_with("PAR1")) return true;
  throw InputError("{} does not start as a Parquet file does; check data.format, or copy the file again",
                   path.string());
}

// `start` is that of the text. `extension` is empty if the format is stated.
FileFormat format_of_text(const fs::path& path, std::string_view start, v1::DataFormat stated,
                          const std::string& extension) {
  if (has_utf16_mark(start))
    throw InputError("{} is UTF-16; save it as UTF-8, for example with 'iconv -f utf-16 -t utf-8'",
                     path.string());
  if (const auto format = format_of_records(stated, extension)) return *format;
  if (stated == v1::DATA_FORMAT_AUTO) refuse_structured(path, extension, start);
  if (stated == v1::DATA_FORMAT_AUTO && start.find('\0') != std::string::npos) {
    throw InputError(
        "{} is not text; set data.format to uint16 or uint32 if it holds tokens, or to text to read it "
        "anyway",
        path.string());
  }
  return FileFormat::kText;
}

FileFormat format_of_compressed(const fs::path& path, v1::DataFormat stated) {
  constexpr std::array kSuffixes = {".gz", ".gzip", ".zst", ".zstd"};
  constexpr std::array kNotText = {".bin",    ".u16",     ".uint16", ".u32", ".uint32",
                                   ".tokens", ".parquet", ".tar",    ".tgz"};
  fs::path name = to_lower(path.filename().string());
  if (std::ranges::count(kSuffixes, name.extension()) > 0) name = name.stem();
  const std::string extension = stated == v1::DATA_FORMAT_AUTO ? name.extension() : "";
  if (const auto format = format_of_records(stated, extension)) return *format;
  if (std::ranges::count(kNotText, extension) > 0 ||
      (stated != v1::DATA_FORMAT_AUTO && stated != v1::DATA_FORMAT_TEXT))
    throw InputError("{} is compressed, which only text, JSON and CSV files may be; unpack it",
                     path.string());
  std::string start;
  FileStream({path, FileFormat::kText}).fill(start, kProbeBytes);
  return format_of_text(path, std::string_view(start).substr(0, kProbeBytes), stated, extension);
}

}  // namespace

std::string DataFile::place(int64_t line) const {
  return fmt::format("{}{}{}", path.string(), format == FileFormat::kParquet ? ", row " : ":", line);
}

std::vector<fs::path> expand_data_paths(std::string_view key, const std::vector<std::string>& patterns,
                                        std::string_view cure, const FileFilter& is_wanted) {
  std::vector<fs::path> paths;
  for (const std::string& pattern : patterns) {
    std::vector<std::string> matches = files_named_by(pattern);
    const bool is_glob = !path_exists(pattern) && pattern.find_first_of("*?[") != std::string::npos;
    std::erase_if(matches, [&](const std::string& match) {
      if (pattern.find("**") != std::string::npos && fs::is_directory(match)) return true;
      return is_wanted && !is_wanted(match, is_glob);
    });
    if (matches.empty()) throw InputError("{}: no file matches {}; {}", key, pattern, cure);
    for (const std::string& match : matches) {
      if (fs::is_directory(match))
        throw InputError("{}: {} is a folder; name its files, as in {}/*.txt", key, match, match);
      paths.emplace_back(match);
    }
  }
  return paths;
}

FileFormat detect_format(const fs::path& path, v1::DataFormat stated, int vocabulary) {
  const std::string start = File::open_to_read(path).read_at(0, kProbeBytes);
  if (const auto format = format_by_header(path, start, stated)) return *format;
  refuse_containers(path, start);
  if (!compression_of(start).empty()) return format_of_compressed(path, stated);
  if (is_parquet(path, start, stated)) return FileFormat::kParquet;
  if (stated == v1::DATA_FORMAT_UINT16) return FileFormat::kUint16;
  if (stated == v1::DATA_FORMAT_UINT32) return FileFormat::kUint32;
  const std::string extension = stated == v1::DATA_FORMAT_AUTO ? to_lower(path.extension().string()) : "";
  if (extension == ".u16" || extension == ".uint16") return FileFormat::kUint16;
  if (extension == ".u32" || extension == ".uint32") return FileFormat::kUint32;
  if (extension == ".bin") return detect_bare_tokens(File::open_to_read(path), vocabulary);
  const FileFormat format = format_of_text(path, start, stated, extension);
  if (format == FileFormat::kJson) require_whole_json(path);
  return format;
}

}  // namespace tlcoord
