#include "worker/engine/data/token_cache.h"

#include "common/base/hash.h"
#include "common/base/log.h"
#include "common/base/text.h"

namespace tlcoord {
namespace {

constexpr size_t kChunkBytes = 1 << 20;
constexpr size_t kMaxBytesWithoutSpace = 64 << 20;

// A cache starts with this line. It holds the format's version and tells whether the text has changed.
std::string stamp_of(const fs::path& path, const MappedFile& text) {
  const auto modified = static_cast<uint64_t>(fs::last_write_time(path).time_since_epoch().count());
  return fmt::format("tlcoord tokens 1 {}\n", to_hex(fingerprint(text.bytes(), modified)));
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
  const std::string stamp = stamp_of(text, file);
  const fs::path cache =
      cache_folder / (to_hex(checksum(text.native(), tokenizer.file().fingerprint)) + ".tokens");
  if (!path_exists(cache) || File::open_to_read(cache).read_at(0, std::ssize(stamp)) != stamp) {
    log::info("tokenising {}", text.string());
    make_folders(cache_folder);
    replace_file(cache, [&](File& draft) {
      draft.write(stamp);
      write_tokens(text, file, tokenizer, draft);
    });
  }
  return {MappedFile(cache), std::ssize(stamp), sizeof(int32_t), text, vocabulary};
}

}  // namespace tlcoord
