#include "tests/fuzz/readers.h"

#include <map>

#include "common/archive/archive.h"
#include "common/archive/folder_writer.h"
#include "common/base/text.h"
#include "common/data/chunk_encoder.h"
#include "common/data/corpus.h"
#include "common/plan/planner.h"
#include "common/spec/job_file.h"
#include "common/tokenizer/cuts.h"
#include "common/tokenizer/decode.h"
#include "common/weights/safetensors.h"
#include "proto/job/data.proto.h"

namespace tlcoord::test {
namespace {

constexpr int kVocabulary = 70'000;
// In an input that stands for two things.
constexpr std::string_view kSeparator = "\n====\n";

fs::path write(const char* name, std::string_view bytes) {
  static const TemporaryFolder folder("tlcoord-fuzz");
  File::create(folder.path() / name).write(bytes);
  return folder.path() / name;
}

std::pair<std::string_view, std::string_view> two_parts(std::string_view bytes) {
  const size_t at = bytes.find(kSeparator);
  if (at == std::string_view::npos) return {bytes, {}};
  return {bytes.substr(0, at), bytes.substr(at + kSeparator.size())};
}

void read_safetensors(std::string_view bytes) {
  const SafetensorsFile file(write("model.safetensors", bytes));
  for (const auto& [name, tensor] : file.tensors()) {
    if (!tensor.is_floating()) continue;
    uint64_t count = 1;
    for (const int64_t extent : tensor.shape) count *= extent;
    TL_ASSERT(count <= bytes.size());
    std::vector<float> values(count);
    if (count > 0) tensor.read(0, 1, std::ssize(values), values.data());
  }
}

// A tokenizer.json, and a text.
void read_tokenizer(std::string_view bytes) {
  const auto [json, raw_text] = two_parts(bytes);
  const TokenizerFile file = parse_tokenizer("tokenizer.json", {{"tokenizer.json", std::string(json)}}, "{}");
  const std::string text = repair_utf8(raw_text);
  Tokenizer tokenizer(file);
  std::vector<int32_t> whole;
  tokenizer.encode(text, whole);
  if (file.decoding != Decoding::kUnsupported)
    TL_ASSERT(find_invalid_utf8(decode(file, whole)) == std::string::npos);

  const Cuts cuts(file);
  std::vector<int32_t> parts;
  for (size_t begin = 0, end = 0; end != std::string::npos; begin = end) {
    end = cuts.find(text, begin + 1);
    tokenizer.encode_part(std::string_view(text).substr(begin, end - begin), begin == 0, parts);
  }
  TL_ASSERT(parts == whole);
}

// A token file or JSONL, and perhaps Megatron's index.
void read_token_file(std::string_view bytes) {
  const auto [tokens, index] = two_parts(bytes);
  if (tokens.starts_with('{')) {
    TextEncoder encoder(nullptr);
    ChatEncoder chats(nullptr, nullptr);
    encode_chunk({"data.jsonl", FileFormat::kJsonl}, {std::string(tokens)}, encoder, chats);
    return;
  }
  write("data.idx", index);
  const fs::path path = write("data.bin", tokens);
  const TemporaryFolder folder("tlcoord-fuzz-cache");
  const TokenCache cache(folder.path(), kVocabulary);
  const Notify quietly = [](const std::string&) {};
  Corpus::Files files;
  files.Add(cache.admit({path, detect_format(path, v1::DATA_FORMAT_AUTO, kVocabulary)}, nullptr, quietly));
  const auto samples = Corpus("data.train", files, cache).open(4, std::nullopt, quietly);
  samples->fingerprint();
  for (int64_t each = 0; each < samples->count(); ++each) samples->read(each);
}

void read_upload(std::string_view bytes) {
  const TemporaryFolder folder("tlcoord-fuzz-upload");
  FolderWriter writer(folder.path());
  read_archive(bytes, std::bind_front(&FolderWriter::add, &writer));
  writer.finish();
}

void read_job_file(std::string_view bytes) { plan_job(load_job_file(write("job.yaml", bytes), {}).job); }

}  // namespace

bool feed(const std::string& reader, std::string_view bytes) {
  static const std::map<std::string, void (*)(std::string_view)> readers = {{"safetensors", read_safetensors},
                                                                            {"tokenizer", read_tokenizer},
                                                                            {"token-file", read_token_file},
                                                                            {"job-file", read_job_file},
                                                                            {"upload", read_upload}};
  try {
    readers.at(reader)(bytes);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace tlcoord::test
