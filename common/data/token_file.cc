#include "common/data/token_file.h"

#include <cstring>
#include <vector>

#include "common/base/hash.h"

namespace tlcoord {

int64_t count_tokens(int64_t bytes, const TokenLayout& layout, const fs::path& source) {
  bytes -= layout.header_bytes + layout.table_bytes();
  if (bytes % layout.token_bytes != 0) {
    throw InputError(
        "{} has {} bytes, which is not a whole number of uint{} tokens; check data.format, and that the file "
        "is complete",
        source.string(), bytes, 8 * layout.token_bytes);
  }
  return bytes / layout.token_bytes;
}

void unpack_tokens(std::string_view bytes, int token_bytes, int vocabulary, const fs::path& source,
                   int64_t first, std::span<int32_t> out) {
  const auto unpack = [&]<typename Id>(Id id) {
    TL_ASSERT(bytes.size() == out.size() * sizeof id);
    for (size_t i = 0; i < out.size(); ++i) {
      std::memcpy(&id, &bytes[i * sizeof id], sizeof id);
      if (id >= static_cast<uint64_t>(vocabulary)) {
        throw InputError(
            "{}: the token at offset {} has id {}, but the model's vocabulary has {}; check data.format, "
            "data.tokenizer and vocab_size",
            source.string(), first + i, id, vocabulary);
      }
      out[i] = static_cast<int32_t>(id);
    }
  };
  switch (token_bytes) {
    case 1: return unpack(uint8_t{});
    case 2: return unpack(uint16_t{});
    case 4: return unpack(uint32_t{});
    default: return unpack(uint64_t{});
  }
}

TokenFile::TokenFile(CheckedFile file, const TokenLayout& layout, fs::path source, int vocabulary)
    : file_(std::move(file)),
      layout_(layout),
      size_(count_tokens(file_.size(), layout, source)),
      source_(std::move(source)),
      vocabulary_(vocabulary) {}

void TokenFile::read(int64_t first, std::span<int32_t> out) const {
  TL_ASSERT(first >= 0 && first + std::ssize(out) <= size());
  std::string bytes(out.size() * layout_.token_bytes, '\0');
  file_.read(layout_.header_bytes + first * layout_.token_bytes, bytes);
  unpack_tokens(bytes, layout_.token_bytes, vocabulary_, source_, first, out);
}

// Entry -1 is all zeros.
template <typename Entry>
Entry TokenFile::entry(int64_t table_offset, int64_t index) const {
  Entry value{};
  if (index >= 0)
    file_.read(table_offset + index * int64_t{sizeof value}, {reinterpret_cast<char*>(&value), sizeof value});
  return value;
}

std::vector<CountedSpan> TokenFile::read_spans(int64_t index) const {
  const int64_t table = file_.size() - layout_.table_bytes();
  if (!layout_.has_chats()) {
    const auto ends = entry<ExampleEnds>(table, index);
    return {{entry<ExampleEnds>(table, index - 1).completion, ends.prompt, ends.completion}};
  }
  const int64_t counts = table + layout_.chats.spans * int64_t{sizeof(CountedSpan)};
  const Range own{entry<int64_t>(counts, index - 1), entry<int64_t>(counts, index)};
  std::vector<CountedSpan> spans;
  if (own.begin < 0 || own.end > layout_.chats.spans) return spans;
  for (int64_t i = own.begin; i < own.end; ++i) spans.push_back(entry<CountedSpan>(table, i));
  return spans;
}

std::vector<CountedSpan> TokenFile::example(int64_t index) const {
  TL_ASSERT(index >= 0 && index < examples());
  std::vector<CountedSpan> spans = read_spans(index);
  bool is_whole = !spans.empty();
  CountedSpan before;
  for (const CountedSpan& span : spans) {
    const bool is_in_order =
        span.sequence >= before.end || (span.sequence == before.sequence && span.begin >= before.end);
    is_whole = is_whole && is_in_order && span.sequence <= span.begin && span.begin < span.end &&
               span.end <= size() && span.end - span.sequence >= 2;
    before = span;
  }
  if (!is_whole) {
    throw InputError("{}: the bounds of example {} are damaged; copy the file again, or tokenise again",
                     source_.string(), index + 1);
  }
  return spans;
}

uint64_t TokenFile::fingerprint(uint64_t seed) const {
  // Over ids and not bytes, so that the same tokens in another format are the same data.
  uint64_t hash = scramble(seed ^ size());
  std::vector<int32_t> ids;
  for (const Range block : fingerprint_blocks(size())) {
    ids.resize(block.size());
    read(block.begin, ids);
    hash = checksum(bytes_of(ids.data(), ids.size()), hash);
  }
  return hash;
}

}  // namespace tlcoord
