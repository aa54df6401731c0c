#include "worker/engine/data/token_cache.h"

#include "common/base/hash.h"
#include "common/base/log.h"
#include "common/base/text.h"

namespace tlcoord {
namespace {

constexpr size_t kChunkBytes = 1 << 20;
constexpr size_t kMaxBytesWithoutSpace = 64 << 20;

constexpr uint64_t kVersion = 1;

// The ids follow this, as 32-bit words.
struct CacheHeader {
  uint64_t version = kVersion;
  int64_t text_modified = 0;
  uint64_t text_fingerprint = 0;
  uint64_t text_checksum = 0;
  uint64_t tokens_fingerprint = 0;
};

int64_t modified(const fs::path& path) { return fs::last_write_time(path).time_since_epoch().count(); }

uint64_t whole_checksum(const MappedFile& file) {
  uint64_t hash = 0;
  for (size_t at = 0; at < file.bytes().size(); at += kChunkBytes) {
    hash = checksum(file.bytes().substr(at, kChunkBytes), hash);
    file.release_pages();
  }
  return hash;
}

uint64_t tokens_fingerprint(const MappedFile& cache) {
  return fingerprint(cache.bytes().substr(sizeof(CacheHeader)));
}

// Nodes may each have their own copy of the text, so another time of change only calls for reading it all.
bool is_current(const fs::path& cache_path, const fs::path& text_path, const MappedFile& text) {
  if (!path_exists(cache_path)) return false;
  const MappedFile cache(cache_path);
  CacheHeader header;
  if (cache.bytes().copy(reinterpret_cast<char*>(&header), sizeof header) < sizeof header) return false;
  return header.version == kVersion && header.tokens_fingerprint == tokens_fingerprint(cache) &&
         header.text_fingerprint == fingerprint(text.bytes()) &&
         (header.text_modified == modified(text_path) || header.text_checksum == whole_checksum(text));
}

// Ids are kept whole even if the model's vocabulary is smaller, for the error that names them.
void write_tokens(const fs::path& path, const MappedFile& file, Tokenizer& tokenizer, File& cache) {
  const std::string_view text = file.bytes();
  std::vector<int32_t> tokens;
  for (size_t at = text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0; at < text.size();) {
    const std::string_view window = text.substr(at, kMaxBytesWithoutSpace);
    const std::string_view part = window.substr(0, tokenizer.find_cut(window, kChunkBytes));
    if (part.size() == kMaxBytesWithoutSpace) {
      throw InputError("{}:{}: 64 MiB follow without a space or line end; break the text into lines",
                       path.string(), line_at(text, at));
    }
    if (const size_t bad = find_invalid_utf8(part); bad != std::string_view::npos) {
      throw InputError("{}:{}: this is not UTF-8 (at byte {}); convert the file, for example with iconv",
                       path.string(), line_at(text, at + bad), at + bad);
    }
    tokens.clear();
    tokenizer.encode(part, tokens);
    cache.write(bytes_of(tokens.data(), tokens.size()));
    file.release_pages();
    at += part.size();
  }
  cache.write(bytes_of(&tokenizer.file().end_token, 1));
}

}  // namespace

TokenFile open_tokenised(const fs::path& text, Tokenizer& tokenizer, const fs::path& cache_folder,
                         int vocabulary) {
  const MappedFile file(text);

  const fs::path cache =
      cache_folder / (to_hex(checksum(text.native(), tokenizer.file().fingerprint)) + ".tokens");
  if (!is_current(cache, text, file)) {
    log::info("tokenising {}", text.string());
    make_folders(cache_folder);
    replace_file(cache, [&](File& draft) {
      CacheHeader header{kVersion, modified(text), fingerprint(file.bytes()), whole_checksum(file)};
      draft.write(bytes_of(&header, 1));
      write_tokens(text, file, tokenizer, draft);
      header.tokens_fingerprint = tokens_fingerprint(MappedFile(draft.path()));
      draft.write_at(0, bytes_of(&header, 1));
    });
  }
  return {MappedFile(cache), sizeof(CacheHeader), sizeof(int32_t), text, vocabulary};
}

}  // namespace tlcoord
