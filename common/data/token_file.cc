#include "common/data/token_file.h"

#include <cstring>
#include <vector>

#include "common/base/hash.h"

namespace tlcoord {

int64_t count_tokens(int64_t bytes, const TokenLayout& layout, const fs::path& source) {
  bytes -= layout.header_bytes + layout.examples * int64_t{sizeof(ExampleEnds)};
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

TokenFile::Example TokenFile::example(int64_t index) const {
  TL_ASSERT(index >= 0 && index < examples());
  const auto ends_of = [&](int64_t which) {
    ExampleEnds ends;
    const int64_t offset = file_.size() - (examples() - which) * int64_t{sizeof ends};
    if (which >= 0) file_.read(offset, {reinterpret_cast<char*>(&ends), sizeof ends});
    return ends;
  };
  const int64_t begin = ends_of(index - 1).completion;
  const ExampleEnds ends = ends_of(index);
  if (begin < 0 || ends.prompt < begin || ends.completion <= ends.prompt || ends.completion > size() ||
      ends.completion - begin < 2) {
    throw InputError("{}: the bounds of example {} are damaged; copy the file again, or tokenise again",
                     source_.string(), index + 1);
  }
  return {{begin, ends.completion}, ends.prompt - begin};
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
