#include "common/data/token_cache.h"

#include "common/base/hash.h"
#include "common/base/host.h"
#include "common/base/text.h"
#include "common/data/chat_setup.h"
#include "common/data/file_stream.h"
#include "common/data/token_writer.h"

namespace tlcoord {
namespace {

constexpr int64_t kReadBytes = 64 * kCheckedBlockBytes;
constexpr int64_t kUsualCompression = 4;
constexpr uint64_t kVersion = 4;

// An index is this, and then the checksum of each block of the file that has the tokens.
struct IndexHeader {
  uint64_t version = kVersion;
  uint64_t source_stamp = 0;
  uint64_t tokens_stamp = 0;  // 0 unless the tokens are in the cache
  uint64_t text_checksum = 0;
  int64_t file_bytes = 0;
  int64_t header_bytes = 0;
  int64_t token_bytes = 0;
  int64_t examples = 0;
  ChatFooter chats;
  uint64_t chat_checksum = 0;  // of the ChatSetup, if we tokenised chats with it
  uint64_t ids_checksum = 0;
  uint64_t blocks_checksum = 0;

  TokenLayout layout() const { return {header_bytes, static_cast<int>(token_bytes), examples, chats}; }
  int64_t index_bytes() const {
    return int64_t{sizeof(IndexHeader)} +
           ceil_div(file_bytes, kCheckedBlockBytes) * int64_t{sizeof(uint64_t)};
  }
};

std::optional<IndexHeader> read_header(const fs::path& index) {
  if (!path_exists(index)) return std::nullopt;
  const File file = File::open_to_read(index);
  IndexHeader header;
  file.read_at(0, sizeof header).copy(reinterpret_cast<char*>(&header), sizeof header);
  return header.version == kVersion && file.size() == header.index_bytes() ? std::optional(header)
                                                                           : std::nullopt;
}

TokenLayout layout_of(const DataFile& file) {
  const MappedFile mapped(file.path);
  const std::string_view bytes = mapped.bytes();
  switch (file.format) {
    case FileFormat::kUint16: return {.token_bytes = 2};
    case FileFormat::kUint32: return {.token_bytes = 4};
    case FileFormat::kInt64: return {.token_bytes = 8};
    case FileFormat::kLlmc: return read_llmc_header(file.path, bytes);
    case FileFormat::kMegatron: return read_megatron_index(file.path, bytes);
    case FileFormat::kPrepared: return read_prepared_layout(file.path, bytes);
    default: return {.header_bytes = bytes.starts_with(kByteOrderMark) ? std::ssize(kByteOrderMark) : 0};
  }
}

uint64_t checksum_of_file(const fs::path& path, const Notify& on_progress) {
  const File file = File::open_to_read(path);
  RunningChecksum sum;
  for (int64_t at = 0; at < file.size(); at += kReadBytes) {
    on_progress("reading " + path.string());
    sum.add(file.read_at(at, kReadBytes));
  }
  return sum.value();
}

// Returns the checksums of the blocks, and completes `header`.
std::vector<uint64_t> scan(const DataFile& tokens, const fs::path& source, int vocabulary,
                           IndexHeader& header, const Notify& on_progress) {
  const TokenLayout layout = layout_of(tokens);
  const File file = File::open_to_read(tokens.path);
  header.file_bytes = file.size();
  header.header_bytes = layout.header_bytes;
  header.token_bytes = layout.token_bytes;
  header.examples = layout.examples;
  header.chats = layout.chats;
  const Range ids_extent{
      layout.header_bytes,
      layout.header_bytes + count_tokens(file.size(), layout, source) * layout.token_bytes};
  std::vector<uint64_t> checksums;
  std::vector<int32_t> ids;
  RunningChecksum ids_sum;
  for (int64_t at = 0; at < header.file_bytes; at += kReadBytes) {
    on_progress("reading " + source.string());
    const std::string bytes = file.read_at(at, kReadBytes);
    for (size_t block = 0; block < bytes.size(); block += kCheckedBlockBytes)
      checksums.push_back(checksum(std::string_view(bytes).substr(block, kCheckedBlockBytes)));
    const Range part = intersect(ids_extent, {at, at + std::ssize(bytes)});
    if (part.empty()) continue;
    ids.resize(part.size() / layout.token_bytes);
    unpack_tokens(std::string_view(bytes).substr(part.begin - at, ids.size() * layout.token_bytes),
                  layout.token_bytes, vocabulary, source,
                  (part.begin - ids_extent.begin) / layout.token_bytes, ids);
    ids_sum.add(bytes_of(ids.data(), ids.size()));
  }
  header.ids_checksum = ids_sum.value();
  header.blocks_checksum = checksum(bytes_of(checksums.data(), checksums.size()));
  return checksums;
}

void tokenise(const DataFile& text, const TokenizerFile* tokenizer, const ChatSetup* chat, const fs::path& to,
              const Notify& on_progress) {
  const int64_t expansion = is_converted(text) ? kUsualCompression : 1;
  const int64_t megabytes = 1 + (File::open_to_read(text.path).size() * expansion >> 20);
  const auto threads = static_cast<int>(std::min<int64_t>(usable_cores(), megabytes));
  const auto tell = [&](int64_t /*bytes*/, const PreparedHeader& /*so_far*/) {
    on_progress("tokenising " + text.path.string());
  };
  replace_file(to, [&](File& draft) { write_prepared({{text}, tokenizer, threads, tell, chat}, draft); });
}

}  // namespace

v1::InputFile TokenCache::admit(const DataFile& file, const TokenizerFile* tokenizer,
                                const Notify& on_progress, const ChatSetup* chat) const {
  const bool is_tokenised =
      file.has_records() || (file.is_text() && tokenizer != nullptr) || is_converted(file);
  v1::InputFile input;
  input.set_path(file.path);
  input.set_format(static_cast<int>(file.format));
  input.set_cache_name(
      to_hex(checksum(fmt::format("{} {} {} {}", input.path(), input.format(), vocabulary_,
                                  is_tokenised && tokenizer != nullptr ? tokenizer->checksum : 0))));
  const fs::path index = folder_ / (input.cache_name() + ".index");
  const fs::path tokens = folder_ / (input.cache_name() + ".tokens");
  const std::optional<IndexHeader> earlier = read_header(index);
  IndexHeader header{.source_stamp = change_stamp(file.path),
                     .tokens_stamp = is_tokenised ? change_stamp(tokens) : 0};
  const uint64_t chat_checksum = chat != nullptr ? chat->checksum() : 0;
  const bool has_tokens = earlier && earlier->tokens_stamp == header.tokens_stamp &&
                          (earlier->chat_checksum == 0 || earlier->chat_checksum == chat_checksum);
  if (has_tokens && earlier->source_stamp == header.source_stamp) {
    input.set_index_checksum(earlier->blocks_checksum);
    return input;
  }

  make_folders(folder_);
  if (is_tokenised) {
    header.text_checksum = checksum_of_file(file.path, on_progress);
    if (!has_tokens || earlier->text_checksum != header.text_checksum)
      tokenise(file, tokenizer, chat, tokens, on_progress);
    header.tokens_stamp = change_stamp(tokens);
  }
  const std::vector<uint64_t> checksums = scan(is_tokenised ? DataFile{tokens, FileFormat::kPrepared} : file,
                                               file.path, vocabulary_, header, on_progress);
  if (is_tokenised && header.layout().has_chats()) header.chat_checksum = chat_checksum;
  if (change_stamp(file.path) != header.source_stamp)
    throw InputError("{} changed while it was being read; submit the job once it is complete", input.path());
  replace_file(index, [&](File& draft) {
    draft.write(bytes_of(&header, 1));
    draft.write(bytes_of(checksums.data(), checksums.size()));
  });
  input.set_index_checksum(header.blocks_checksum);
  return input;
}

bool TokenCache::has(const v1::InputFile& input) const {
  const std::optional<IndexHeader> header = read_header(folder_ / (input.cache_name() + ".index"));
  return header && header->blocks_checksum == input.index_checksum() &&
         (header->tokens_stamp == 0 || path_exists(folder_ / (input.cache_name() + ".tokens")));
}

TokenFile TokenCache::open(const v1::InputFile& input) const {
  const auto index = std::make_shared<MappedFile>(folder_ / (input.cache_name() + ".index"));
  IndexHeader header;
  index->bytes().copy(reinterpret_cast<char*>(&header), sizeof header);
  if (header.blocks_checksum != input.index_checksum())
    throw InputError("{} has changed since the job was submitted; restore it to resume", input.path());
  const fs::path path =
      header.tokens_stamp != 0 ? folder_ / (input.cache_name() + ".tokens") : fs::path(input.path());
  return {{path, header.file_bytes, index->bytes().substr(sizeof header), index, blocks_},
          header.layout(),
          input.path(),
          vocabulary_};
}

uint64_t TokenCache::checksum_of_ids(const v1::InputFile& input) const {
  return read_header(folder_ / (input.cache_name() + ".index")).value().ids_checksum;
}

TokenLayout TokenCache::layout(const v1::InputFile& input) const {
  return read_header(folder_ / (input.cache_name() + ".index")).value().layout();
}

}  // namespace tlcoord
