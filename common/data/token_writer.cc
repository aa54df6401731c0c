#include "common/data/token_writer.h"

#include <unistd.h>

#include <condition_variable>
#include <cstring>
#include <functional>
#include <mutex>
#include <thread>

#include "common/data/chunk_encoder.h"
#include "common/data/rows.h"
#include "common/tokenizer/cuts.h"

namespace tlcoord {
namespace {

// The chunks of all the texts, in order.
class ChunkSource {
 public:
  explicit ChunkSource(const Tokenising& work) : texts_(work.texts) {
    if (work.tokenizer != nullptr) cuts_.emplace(*work.tokenizer);
  }

  std::optional<std::pair<const DataFile*, TextChunk>> next() {
    for (; index_ < texts_.size(); ++index_, text_.reset(), records_.reset()) {
      const DataFile& file = texts_[index_];
      if (!text_ && !records_) open(file);
      if (auto chunk = text_ ? text_->next() : records_->next()) return std::pair(&file, std::move(*chunk));
    }
    return std::nullopt;
  }

 private:
  void open(const DataFile& file) {
    if (file.has_records()) {
      records_.emplace(file);
      return;
    }
    const auto find = [this](std::string_view text, size_t least) {
      return cuts_ ? cuts_->find(text, least) : least;
    };
    text_.emplace(
        file, Boundary{find, "64 MiB follow without a space between words; break the text into documents"});
  }

  const std::vector<DataFile>& texts_;
  std::optional<Cuts> cuts_;
  size_t index_ = 0;
  std::optional<TextReader> text_;
  std::optional<RecordChunks> records_;
};

// A table follows the last token, so until then it waits in a nameless file beside the output.
template <typename Entry>
class WaitingTable {
 public:
  void append(const std::vector<Entry>& entries, const File& out) {
    if (entries.empty()) return;
    if (!file_)
      unlink(file_.emplace(out.path().string() + ".ends", O_RDWR | O_CREAT | O_EXCL).path().c_str());
    file_->write(bytes_of(entries.data(), entries.size()));
    size_ += std::ssize(entries);
  }

  int64_t size() const { return size_; }

  // Writes what `convert` makes of each entry.
  template <typename Convert = std::identity>
  void copy_to(File& out, Convert convert = {}) const {
    constexpr int64_t kBytes = sizeof(Entry) << 16U;
    for (int64_t at = 0; file_ && at < file_->size(); at += kBytes) {
      const std::string bytes = file_->read_at(at, kBytes);
      std::string converted;
      for (size_t offset = 0; offset < bytes.size(); offset += sizeof(Entry)) {
        Entry entry{};
        bytes.copy(reinterpret_cast<char*>(&entry), sizeof entry, offset);
        const auto result = convert(entry);
        converted += bytes_of(&result, 1);
      }
      out.write(converted);
    }
  }

 private:
  std::optional<File> file_;
  int64_t size_ = 0;
};

class PreparedWriter {
 public:
  PreparedWriter(const Tokenising& work, File& out)
      : chat_(work.chat), out_(out), header_offset_(out.size()) {
    if (const TokenizerFile* tokenizer = work.tokenizer) {
      header_.token_bytes = tokenizer->largest_id <= UINT16_MAX ? 2 : 4;
      header_.tokenizer_checksum = tokenizer->json_checksum;
    }
    out_.write(bytes_of(&header_, 1));
  }

  const PreparedHeader& header() const { return header_; }

  // Any thread may call this.
  std::string pack(const std::vector<int32_t>& tokens) const {
    const size_t width = header_.token_bytes;
    std::string bytes(tokens.size() * width + sizeof(int32_t), '\0');
    for (size_t i = 0; i < tokens.size(); ++i) std::memcpy(&bytes[i * width], &tokens[i], sizeof(int32_t));
    bytes.resize(tokens.size() * width);
    return bytes;
  }

  void append(EncodedChunk& chunk, std::string_view packed) {
    kinds_.note(chunk.kinds);
    out_.write(packed);
    const int64_t first = header_.tokens;
    for (CountedSpan& span : chunk.spans)
      span = {first + span.sequence, first + span.begin, first + span.end};
    for (int64_t& end : chunk.example_ends) end += spans_.size();
    spans_.append(chunk.spans, out_);
    example_ends_.append(chunk.example_ends, out_);
    if (chunk.end_of_turn) end_of_turn_ = chunk.end_of_turn;
    header_.tokens += std::ssize(chunk.tokens);
    header_.examples = example_ends_.size();
  }

  void finish() {
    if (end_of_turn_) {
      header_.version = kVersionWithChats;
      spans_.copy_to(out_);
      example_ends_.copy_to(out_);
      const ChatFooter footer{spans_.size(), chat_->template_checksum(), *end_of_turn_, chat_->loss_on};
      out_.write(bytes_of(&footer, 1));
    } else {
      spans_.copy_to(out_, [](const CountedSpan& span) { return ExampleEnds{span.begin, span.end}; });
    }
    out_.write_at(header_offset_, bytes_of(&header_, 1));
  }

 private:
  const ChatSetup* chat_;
  File& out_;
  int64_t header_offset_;
  PreparedHeader header_;
  SampleKinds kinds_;
  WaitingTable<CountedSpan> spans_;
  WaitingTable<int64_t> example_ends_;
  std::optional<int32_t> end_of_turn_;  // once there is a chat
};

// Each thread takes a chunk, encodes it, and waits for its turn to write it or to fail.
class Pipeline {
 public:
  Pipeline(const Tokenising& work, File& out) : work_(work), source_(work), writer_(work, out) {}

  PreparedHeader run() {
    {
      std::vector<std::jthread> helpers;
      for (int i = 1; i < work_.threads; ++i) helpers.emplace_back([this] { take_part(); });
      take_part();
    }
    if (failure_) std::rethrow_exception(failure_);
    writer_.finish();
    return writer_.header();
  }

 private:
  void take_part() {
    TextEncoder encoder(work_.tokenizer);
    ChatEncoder chats(work_.tokenizer, work_.chat);
    for (bool goes_on = true; goes_on;) {
      int64_t turn = 0;
      try {
        goes_on = do_chunk(encoder, chats, turn);
      } catch (const std::exception&) {
        in_turn(turn, [] { throw; });
        return;
      }
    }
  }

  bool do_chunk(TextEncoder& encoder, ChatEncoder& chats, int64_t& turn) {
    std::unique_lock reading(source_mutex_);
    turn = turns_given_++;
    auto next = source_.next();
    reading.unlock();
    if (!next) {
      in_turn(turn, [] {});
      return false;
    }
    const int64_t bytes = next->second.file_bytes;
    EncodedChunk encoded =
        encode_chunk(*next->first, std::move(next->second), encoder, chats, [this] { repeat_progress(); });
    const std::string packed = writer_.pack(encoded.tokens);
    return in_turn(turn, [&] {
      writer_.append(encoded, packed);
      if (work_.on_progress) work_.on_progress(bytes_done_ += bytes, writer_.header());
    });
  }

  void repeat_progress() {
    const std::lock_guard lock(writer_mutex_);
    if (failure_) std::rethrow_exception(failure_);
    if (work_.on_progress) work_.on_progress(bytes_done_, writer_.header());
  }

  // False once any turn has failed.
  bool in_turn(int64_t turn, const std::function<void()>& action) {
    std::unique_lock lock(writer_mutex_);
    turn_changed_.wait(lock, [&] { return turns_done_ == turn; });
    try {
      if (!failure_) action();
    } catch (const std::exception&) {
      failure_ = std::current_exception();
    }
    ++turns_done_;
    turn_changed_.notify_all();
    return !failure_;
  }

  const Tokenising& work_;

  std::mutex source_mutex_;
  ChunkSource source_;
  int64_t turns_given_ = 0;

  std::mutex writer_mutex_;
  std::condition_variable turn_changed_;
  PreparedWriter writer_;
  int64_t turns_done_ = 0;
  int64_t bytes_done_ = 0;
  std::exception_ptr failure_;
};

}  // namespace

PreparedHeader write_prepared(const Tokenising& work, File& out) { return Pipeline(work, out).run(); }

}  // namespace tlcoord
