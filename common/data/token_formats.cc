#include "common/data/token_formats.h"

namespace tlcoord {
namespace {

using namespace std::string_view_literals;

constexpr int32_t kLlmcGpt2Magic = 20240520;
constexpr int32_t kLlmcLlama3Magic = 20240801;
constexpr int64_t kLlmcHeaderBytes = 1024;
constexpr std::string_view kMegatronMagic = "MMIDIDX\0\0"sv;
constexpr uint64_t kMegatronHeaderBytes = 34;

// Bytes past the end read as 0, and fail the checks of size that follow.
template <typename T>
T value_at(std::string_view bytes, size_t offset) {
  T value{};
  if (offset < bytes.size()) bytes.copy(reinterpret_cast<char*>(&value), sizeof value, offset);
  return value;
}

fs::path index_of(fs::path bin) { return bin.replace_extension(".idx"); }

int megatron_token_bytes(const fs::path& index, int code) {
  if (code == 1) return 1;
  if (code == 8) return 2;
  if (code == 4) return 4;
  throw InputError("{}: its dtype, {}, is not uint8, uint16 or int32; write the tokens again as one of those",
                   index.string(), code);
}

TokenLayout layout_of(const PreparedHeader& header, std::string_view bytes) {
  TokenLayout layout{sizeof header, static_cast<int>(header.token_bytes), header.examples};
  if (header.version == kVersionWithChats)
    layout.chats = value_at<ChatFooter>(bytes, bytes.size() - sizeof(ChatFooter));
  return layout;
}

}  // namespace

int64_t TokenLayout::table_bytes() const {
  if (!has_chats()) return examples * int64_t{sizeof(ExampleEnds)};
  return chats.spans * int64_t{sizeof(CountedSpan)} + examples * int64_t{sizeof(int64_t)} +
         int64_t{sizeof chats};
}

bool has_prepared_header(std::string_view start) {
  const PreparedHeader ours;
  return start.starts_with(bytes_of(ours.magic.data(), ours.magic.size()));
}

bool has_llmc_header(std::string_view start) {
  const auto magic = value_at<int32_t>(start, 0);
  return magic == kLlmcGpt2Magic || magic == kLlmcLlama3Magic;
}

bool has_megatron_index(const fs::path& either_file) {
  const fs::path index = index_of(either_file);
  return path_exists(index) && File::open_to_read(index).read_at(0, kMegatronMagic.size()) == kMegatronMagic;
}

PreparedHeader read_prepared_header(const fs::path& path, std::string_view bytes) {
  const auto header = value_at<PreparedHeader>(bytes, 0);
  if (header.version < 1 || header.version > kVersionWithChats) {
    throw InputError("{} has format version {}, and this release reads up to {}; upgrade tlcoord",
                     path.string(), header.version, kVersionWithChats);
  }
  const auto size = std::ssize(bytes);
  const auto is_count = [&](int64_t count) { return count >= 0 && count <= size; };
  const bool has_width = header.token_bytes == 1 || header.token_bytes == 2 || header.token_bytes == 4;
  const TokenLayout layout = layout_of(header, bytes);
  const bool has_tables = header.version != kVersionWithChats || (layout.has_chats() && header.examples > 0);
  if (!has_prepared_header(bytes) || !has_width || !is_count(header.tokens) || !is_count(header.examples) ||
      !is_count(layout.chats.spans) || !has_tables ||
      layout.header_bytes + header.tokens * header.token_bytes + layout.table_bytes() != size) {
    throw InputError("{} has {} bytes, which is not what its header says; copy it again, or tokenise again",
                     path.string(), size);
  }
  return header;
}

TokenLayout read_prepared_layout(const fs::path& path, std::string_view bytes) {
  return layout_of(read_prepared_header(path, bytes), bytes);
}

TokenLayout read_llmc_header(const fs::path& path, std::string_view bytes) {
  if (!has_llmc_header(bytes))
    throw InputError("{} does not start with llm.c's header; check data.format", path.string());
  const bool is_narrow = value_at<int32_t>(bytes, 0) == kLlmcGpt2Magic;
  if (const auto version = value_at<int32_t>(bytes, 4); version != (is_narrow ? 1 : 7)) {
    throw InputError("{} has version {} of llm.c's format, and this release reads {}; write it again",
                     path.string(), version, is_narrow ? 1 : 7);
  }
  const TokenLayout layout = {kLlmcHeaderBytes, is_narrow ? 2 : 4};
  const int64_t tokens = value_at<uint32_t>(bytes, 8);
  if (const int64_t size = kLlmcHeaderBytes + tokens * layout.token_bytes; size != std::ssize(bytes)) {
    throw InputError("{} has {} bytes, but its header's {} tokens make {}; check that the file is complete",
                     path.string(), bytes.size(), tokens, size);
  }
  return layout;
}

TokenLayout read_megatron_index(const fs::path& bin, std::string_view bytes) {
  const fs::path path = index_of(bin);
  if (!has_megatron_index(bin)) {
    throw InputError("{} has no Megatron index at {}; put it there, or check data.format", bin.string(),
                     path.string());
  }
  const MappedFile file(path);
  const std::string_view index = file.bytes();
  const auto sequences = value_at<uint64_t>(index, 18);
  const auto documents = value_at<uint64_t>(index, 26);
  if (sequences > index.size() || documents > index.size() ||
      kMegatronHeaderBytes + 12 * sequences + 8 * documents > index.size()) {
    throw InputError("{} is shorter than its header says; check that the file is complete", path.string());
  }
  if (const auto version = value_at<uint64_t>(index, 9); version != 1) {
    throw InputError("{} has version {} of Megatron's format, and this release reads 1; write it again",
                     path.string(), version);
  }
  const int token_bytes = megatron_token_bytes(path, value_at<uint8_t>(index, 17));

  // Megatron writes the sequences end to end, so the last one tells whether the two files belong together.
  uint64_t end = 0;
  if (sequences > 0) {
    const uint64_t length = value_at<uint32_t>(index, kMegatronHeaderBytes + 4 * (sequences - 1));
    end = value_at<uint64_t>(index, kMegatronHeaderBytes + 12 * sequences - 8) + length * token_bytes;
  }
  if (end != bytes.size()) {
    throw InputError("{} has {} bytes, but {} describes {}; check that both are complete and belong together",
                     bin.string(), bytes.size(), path.string(), end);
  }
  return {0, token_bytes};
}

}  // namespace tlcoord
