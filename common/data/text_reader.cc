#include "common/data/text_reader.h"

#include <algorithm>
#include <utility>

#include "common/base/text.h"

namespace tlcoord {
namespace {

constexpr size_t kChunkBytes = 1 << 20;
constexpr size_t kFirstMargin = 1 << 16;
constexpr size_t kMaxMargin = 64 << 20;

}  // namespace

TextReader::TextReader(const DataFile& file, Boundary boundary)
    : file_(file), stream_(file), boundary_(std::move(boundary)) {
  stream_.fill(ahead_, kByteOrderMark.size());
  if (ahead_.starts_with(kByteOrderMark)) offset_ = kByteOrderMark.size();
  ahead_.erase(0, offset_);
}

// Returns the size of the next chunk, which is then at the start of `ahead_`.
size_t TextReader::fill_chunk() {
  for (size_t margin = kFirstMargin;; margin *= 4) {
    stream_.fill(ahead_, kChunkBytes + margin);
    has_ended_ = ahead_.size() < kChunkBytes + margin;
    if (has_ended_) return ahead_.size();
    const std::string_view text = std::string_view(ahead_).substr(0, kChunkBytes + margin);
    if (const size_t end = boundary_.find(text, kChunkBytes); end != std::string_view::npos) return end;
    if (margin >= kMaxMargin)
      throw InputError("{}: {}", file_.place(line_ - 1 + line_at(text, kChunkBytes)), boundary_.lacking);
  }
}

std::optional<TextChunk> TextReader::next() {
  if (has_ended_) return std::nullopt;
  const size_t size = fill_chunk();
  TextChunk chunk{.text = ahead_.substr(0, size),
                  .offset = offset_,
                  .first_line = line_,
                  .is_first = !std::exchange(has_begun_, true),
                  .is_last = has_ended_,
                  .file_bytes = stream_.bytes_done() - file_bytes_};
  ahead_.erase(0, size);
  file_bytes_ = stream_.bytes_done();
  offset_ += std::ssize(chunk.text);
  line_ += std::count(chunk.text.begin(), chunk.text.end(), '\n');
  return chunk;
}

}  // namespace tlcoord
