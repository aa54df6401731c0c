#include "common/data/rows.h"

#include <utility>

#include "common/base/text.h"

namespace tlcoord {
namespace {

Boundary after_lines() {
  return {[](std::string_view text, size_t least) {
            const size_t end = text.find('\n', least);
            return end == std::string_view::npos ? end : end + 1;
          },
          "this line is over 64 MiB long; a JSONL file has one object on each line"};
}

}  // namespace

RecordChunks::RecordChunks(const DataFile& file)
    : file_(file), reader_(file, file.format == FileFormat::kJson ? after_json_objects() : after_lines()) {}

std::optional<TextChunk> RecordChunks::next() {
  std::optional<TextChunk> chunk = reader_.next();
  if (!chunk || file_.format != FileFormat::kJson) return chunk;
  if (chunk->is_first) is_array_ = trim(chunk->text).starts_with('[');
  if (chunk->is_last && is_array_) require_closed_array(file_.path, chunk->text);
  return chunk;
}

bool RowReader::advance() {
  while (!lines_.advance()) {
    std::optional<TextChunk> chunk = chunks_.next();
    if (!chunk) return false;
    lines_ = JsonLines(file_, std::move(*chunk));
  }
  return true;
}

const char* chat_key_of(const JsonLine& row) {
  for (const char* key : {"messages", "conversations", "conversation"}) {
    if (row.has(key)) return key;
  }
  for (const char* key : {"prompt", "completion"}) {
    if (row[key].is_array()) return key;
  }
  return row.has("instruction") ? "instruction" : nullptr;
}

RowKind kind_of(const JsonLine& row) {
  const bool has_pair = row.has("prompt") && row.has("completion");
  if (has_pair && row.has("text"))
    row.refuse("it has 'text' as well as 'prompt' and 'completion'; remove what is not to be learnt");
  if (row.has("text")) return RowKind::kDocument;
  if (has_pair && !row["prompt"].is_array() && !row["completion"].is_array()) return RowKind::kExample;
  if (chat_key_of(row) == nullptr)
    row.refuse_for_lack_of(
        "'messages', or 'text', or 'prompt' and 'completion', or 'instruction' and 'output'");
  return RowKind::kChat;
}

}  // namespace tlcoord
