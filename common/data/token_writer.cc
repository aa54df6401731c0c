#include "common/data/token_writer.h"

#include <unistd.h>

#include <condition_variable>
#include <cstring>
#include <mutex>
#include <thread>

#include "common/data/chunk_encoder.h"
#include "common/tokenizer/cuts.h"

namespace tlcoord {
namespace {

constexpr int64_t kCopyBytes = 1 << 20;

// The chunks of all the texts, in order.
class ChunkSource {
 public:
  explicit ChunkSource(const Tokenising& work) : texts_(work.texts) {
    if (work.tokenizer != nullptr) cuts_.emplace(*work.tokenizer);
  }

  std::optional<std::pair<const DataFile*, TextChunk>> next() {
    for (; index_ < texts_.size(); ++index_, reader_.reset()) {
      const DataFile& file = texts_[index_];
      if (!reader_) reader_.emplace(file.path, boundary_for(file));
      if (auto chunk = reader_->next()) return std::pair(&file, std::move(*chunk));
    }
    return std::nullopt;
  }

 private:
  Boundary boundary_for(const DataFile& file) const {
    if (file.format == FileFormat::kJsonl) return after_lines();
    if (file.format == FileFormat::kJson) return after_json_objects();
    return {[this](std::string_view text, size_t least) { return cuts_ ? cuts_->find(text, least) : least; },
            "64 MiB follow without a space between words; break the text into documents"};
  }

  const std::vector<DataFile>& texts_;
  std::optional<Cuts> cuts_;
  size_t index_ = 0;
  std::optional<TextReader> reader_;
};

class PreparedWriter {
 public:
  PreparedWriter(const TokenizerFile* tokenizer, File& out) : out_(out), header_offset_(out.size()) {
    if (tokenizer != nullptr) {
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
    for (ExampleEnds& ends : chunk.examples)
      ends = {header_.tokens + ends.prompt, header_.tokens + ends.completion};
    if (!chunk.examples.empty()) waiting_ends().write(bytes_of(chunk.examples.data(), chunk.examples.size()));
    header_.tokens += std::ssize(chunk.tokens);
    header_.examples += std::ssize(chunk.examples);
  }

  void finish() {
    for (int64_t at = 0; ends_ && at < ends_->size(); at += kCopyBytes)
      out_.write(ends_->read_at(at, kCopyBytes));
    out_.write_at(header_offset_, bytes_of(&header_, 1));
  }

 private:
  // They follow the last token, so they wait in a nameless file beside the output.
  File& waiting_ends() {
    if (!ends_)
      unlink(ends_.emplace(out_.path().string() + ".ends", O_RDWR | O_CREAT | O_EXCL).path().c_str());
    return *ends_;
  }

  File& out_;
  int64_t header_offset_;
  PreparedHeader header_;
  SampleKinds kinds_;
  std::optional<File> ends_;
};

// Each thread takes a chunk, encodes it, and waits for its turn to write it or to fail.
class Pipeline {
 public:
  Pipeline(const Tokenising& work, File& out) : work_(work), source_(work), writer_(work.tokenizer, out) {}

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
    for (bool goes_on = true; goes_on;) {
      int64_t turn = 0;
      try {
        goes_on = do_chunk(encoder, turn);
      } catch (const std::exception&) {
        in_turn(turn, [] { throw; });
        return;
      }
    }
  }

  bool do_chunk(TextEncoder& encoder, int64_t& turn) {
    std::unique_lock reading(source_mutex_);
    turn = turns_given_++;
    auto next = source_.next();
    reading.unlock();
    if (!next) {
      in_turn(turn, [] {});
      return false;
    }
    const int64_t bytes = std::ssize(next->second.text);
    EncodedChunk encoded = encode_chunk(*next->first, std::move(next->second), encoder);
    const std::string packed = writer_.pack(encoded.tokens);
    return in_turn(turn, [&] {
      writer_.append(encoded, packed);
      if (work_.on_progress) work_.on_progress(bytes_done_ += bytes, writer_.header());
    });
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
