#include <rapidcheck.h>

#include <fstream>

#include "common/base/text.h"
#include "common/data/stream_samples.h"
#include "common/data/token_cache.h"
#include "common/tokenizer/tokenizer.h"
#include "proto/job/data.proto.h"
#include "tests/support/catch.h"
#include "tests/support/scratch.h"

namespace tlcoord::test {
namespace {

using Ids = std::vector<int32_t>;

Ids encode(Tokenizer& tokenizer, std::string_view text) {
  Ids tokens;
  tokenizer.encode(text, tokens);
  return tokens;
}

Ids all_of(const TokenFile& file) {
  Ids tokens(file.size());
  file.read(0, tokens);
  return tokens;
}

const Notify kQuietly = [](const std::string&) {};

TokenFile admitted(const DataFile& file, int vocabulary = 256, const TokenizerFile* tokenizer = nullptr) {
  const TokenCache cache(file.path.parent_path() / "cache", vocabulary);
  return cache.open(cache.admit(file, tokenizer, kQuietly));
}

std::vector<TokenFile> as_bytes(const std::vector<fs::path>& paths) {
  std::vector<TokenFile> files;
  files.reserve(paths.size());
  for (const fs::path& path : paths) files.push_back(admitted({path}));
  return files;
}

int64_t resident_bytes() {
  int64_t size = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident * 4096;
}

}  // namespace

TEST_CASE("the cache follows the text, skips a byte-order mark and names bad bytes") {
  const Scratch scratch;
  const TokenizerFile file =
      parse_tokenizer("tokenizer.json", read_tokenizer_files(golden("tokenizer.json")), "{}");
  Tokenizer tokenizer(file);
  const auto open = [&] { return admitted({scratch / "text"}, 482, &file); };
  const auto tokens_of = [&](const std::string& text) {
    scratch.write("text", text);
    return all_of(open());
  };
  CHECK(tokens_of("the ranks") == encode(tokenizer, "the ranks<|endoftext|>"));
  CHECK(tokens_of("the banks") == encode(tokenizer, "the banks<|endoftext|>"));
  CHECK(tokens_of(std::string(kByteOrderMark) + "x") == tokens_of("x"));
  CHECK_THROWS_WITH(tokens_of("one\ntwo \xE9\n"), has("text:2: this is not UTF-8"));
  CHECK(std::distance(fs::directory_iterator(scratch / "cache"), {}) == 2);  // tokens and checksums

  tokens_of("x");
  const fs::path cache = expand_data_paths("cache", {scratch / "cache/*.tokens"}, "").at(0);
  const auto written = fs::last_write_time(cache);
  fs::last_write_time(scratch.write("text", "x"), written - std::chrono::hours(1));  // as another node's copy
  CHECK(open().size() == 2);
  CHECK((fs::last_write_time(cache) == written));
  fs::resize_file(cache, fs::file_size(cache) - 4);
  CHECK(open().size() == 2);

  std::string long_text;
  while (long_text.size() < 2'500'000) long_text += "the ranks  agree\n\n";
  CHECK((tokens_of(long_text + std::string(200'000, 'a')) ==
         encode(tokenizer, long_text + std::string(200'000, 'a') + "<|endoftext|>")));
}

TEST_CASE("samples run across files and overlap by a token") {
  const Scratch scratch;
  StreamSamples samples(
      as_bytes({scratch.write("a", "abcd"), scratch.write("empty", ""), scratch.write("b", "efghi")}), 3,
      std::nullopt);
  REQUIRE(samples.count() == 2);
  CHECK(samples.read(1).inputs == Ids{'d', 'e', 'f'});
  CHECK(samples.read(1).targets == Ids{'e', 'f', 'g'});
  CHECK(samples.read(1).lengths == Ids{3});
}

TEST_CASE("with a document mask, each document of a sample is a sequence, and does not predict the next") {
  const Scratch scratch;
  const StreamSamples samples(as_bytes({scratch.write("a", "ab.c..de.f")}), 9, '.');
  CHECK(samples.read(0).lengths == Ids{3, 2, 1, 3});
  CHECK(samples.read(0).targets == Ids{'b', '.', -1, '.', -1, -1, 'e', '.', -1});
}

TEST_CASE("memory does not grow with the corpus, and a bad id deep in it is still caught") {
  const Scratch scratch;
  constexpr int64_t kTokens = int64_t{1} << 29;
  File corpus = File::create(scratch / "corpus");
  corpus.truncate(2 * kTokens);
  const int64_t before = resident_bytes();
  std::vector<TokenFile> files;
  files.push_back(admitted({corpus.path(), FileFormat::kUint16}));
  StreamSamples samples(std::move(files), 16, std::nullopt);

  for (int64_t i = 0; i < 4000; ++i) samples.read(i * 4096);  // over half a gigabyte
  CHECK(resident_bytes() - before < 16 << 20);
  corpus.write_at(2 * (kTokens / 2 + 100'000), "\xFF\xFF");
  CHECK_THROWS_WITH(admitted({corpus.path(), FileFormat::kUint16}), has("offset 268535456 has id 65535"));
}

TEST_CASE("formats are told apart, and what is plainly not data is refused") {
  const Scratch scratch;
  const auto detect = [&](const char* name, std::string_view bytes,
                          v1::DataFormat stated = v1::DATA_FORMAT_AUTO) {
    return detect_format(scratch.write(name, bytes), stated, 50257);
  };
  using namespace std::string_view_literals;
  CHECK(detect("notes", "plain") == FileFormat::kText);
  CHECK(detect("a.bin", "\1\0\2\0\3\0\4\0"sv) == FileFormat::kUint16);
  CHECK(detect("a.bin", "\1\0\0\0\3\0\0\0"sv) == FileFormat::kUint32);
  CHECK(detect("a.bin", "\1\0\0\0"sv, v1::DATA_FORMAT_UINT16) == FileFormat::kUint16);
  CHECK_THROWS_WITH(detect("a.dat", "\1\0\2\0"sv), has("set data.format"));
  CHECK_THROWS_WITH(detect("a.txt", "\xFF\xFEh\0"sv), has("UTF-16"));
  CHECK_THROWS_WITH(detect("a.txt", "BZh91AY&SY"), has("bzip2"));
  CHECK(detect("a.jsonl", "{}") == FileFormat::kJsonl);
  CHECK_THROWS_WITH(admitted({scratch.write("odd", "abc"), FileFormat::kUint16}),
                    has("not a whole number of uint16"));
}

TEST_CASE("globs expand in byte order, inside folders with any name") {
  const Scratch scratch;
  const std::vector<fs::path> files = {scratch.write("run [1]/B.txt", ""),
                                       scratch.write("run [1]/a.txt", "")};
  CHECK(expand_data_paths("data.train", {scratch / "run [1]/*.txt"}, "") == files);
  CHECK_THROWS_WITH(expand_data_paths("data.train", {scratch / "run [1]"}, ""), has("is a folder"));
}

TEST_CASE("** matches at every depth") {
  const Scratch scratch;
  const std::vector<fs::path> files = {scratch.write("deep/a.txt", ""), scratch.write("deep/b/c.txt", ""),
                                       scratch.write("deep/b/d/e.txt", "")};
  CHECK(expand_data_paths("data.train", {scratch / "deep/**/*.txt"}, "") == files);
}

TEST_CASE("an edit anywhere in a large file changes its checksum") {
  const Scratch scratch;
  File corpus = File::create(scratch / "corpus");
  corpus.truncate(40 << 20);
  const TokenCache cache(scratch / "cache", 256);
  const auto sum = [&] {
    return cache.checksum_of_ids(cache.admit({corpus.path(), FileFormat::kUint16}, nullptr, kQuietly));
  };
  const uint64_t before = sum();
  corpus.write_at(20'100'002, "\1");
  CHECK(sum() != before);
}

}  // namespace tlcoord::test
