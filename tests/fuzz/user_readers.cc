#include "common/archive/archive.h"
#include "common/archive/folder_writer.h"
#include "common/base/text.h"
#include "common/data/chunk_encoder.h"
#include "common/data/corpus.h"
#include "common/data/file_stream.h"
#include "common/data/rows.h"
#include "common/model/model_config.h"
#include "common/plan/planner.h"
#include "common/spec/job_check.h"
#include "common/spec/job_file.h"
#include "common/tokenizer/cuts.h"
#include "common/tokenizer/decode.h"
#include "common/weights/hugging_face.h"
#include "common/weights/peft.h"
#include "common/weights/safetensors.h"
#include "coordinator/cli/launch/flags.h"
#include "proto/job/data.proto.h"
#include "proto/job/model.proto.h"
#include "tests/fuzz/readers.h"
#include "worker/keeper/progress_reader.h"

namespace tlcoord::test {
namespace {

constexpr int kVocabulary = 70'000;
// In an input that stands for two things.
constexpr std::string_view kSeparator = "\n====\n";

std::pair<std::string_view, std::string_view> two_parts(std::string_view bytes) {
  const size_t at = bytes.find(kSeparator);
  if (at == std::string_view::npos) return {bytes, {}};
  return {bytes.substr(0, at), bytes.substr(at + kSeparator.size())};
}

fs::path in_tests(const char* path) { return fs::path(TL_SOURCE_DIR) / "tests" / path; }

void read_safetensors(std::string_view bytes) {
  const SafetensorsFile file(write_input("model.safetensors", bytes));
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
  write_input("data.idx", index);
  const fs::path path = write_input("data.bin", tokens);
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

void read_job_file(std::string_view bytes) {
  plan_job(load_job_file(write_input("job.yaml", bytes), {}).job);
}

// A job as the coordinator gets it from a client, which may have skipped the job file's checks. The bytes are
// merged into a sound job, so that a short input reaches the planner.
void read_job_message(std::string_view bytes) {
  static const v1::Job sound = load_job_file(in_tests("fuzz/inputs/job-file/train.yaml"), {}).job;
  v1::Job job = sound;
  if (!job.MergeFromString(std::string(bytes))) throw InputError("not a message");
  check_job(job);
  plan_job(job);
}

// A model's config.json, through the planner and back out as an export's.
void read_config_json(std::string_view bytes) {
  static const v1::Job sound = load_job_file(write_input("job.yaml", R"(
model: {config: {}}
data: {train: a.txt, sequence_length: 8}
train: {steps: 1, global_batch_size: 2})"),
                                             {})
                                   .job;
  if (bytes.empty()) throw InputError("an empty config_json means that it has not been read yet");
  v1::Job job = sound;
  job.mutable_model()->set_config_json(std::string(bytes));
  plan_job(job);
  exported_model_config(job.model(), DType::kBFloat16);
}

void read_weight_index(std::string_view bytes) {
  weight_files(write_input(kWeightsIndexName, bytes).parent_path());
}

// An adapter_config.json, beside the weights of a GPT-2's adapter.
void read_adapter_config(std::string_view bytes) {
  static const v1::Architecture model = [] {
    write_input(kAdapterWeightsName, read_file(in_tests("golden/lora_gpt2") / kAdapterWeightsName, 1 << 20));
    v1::ModelSource source;
    source.set_config_json(read_model_config(in_tests("golden/tied")));
    return parse_model_config(source).architecture;
  }();
  PeftAdapter(write_input(kAdapterConfigName, bytes).parent_path(), model).fingerprint();
}

// A .json file of records: an array, or one object on each line.
void read_records(std::string_view bytes) {
  // Python unpacks these.
  if (!compression_of(bytes).empty()) throw InputError("compressed");
  for (RowReader rows({write_input("data.json", bytes), FileFormat::kJson}); rows.advance();)
    kind_of(rows.parse());
}

// The words after `tlcoord launch`, one on each line.
void read_launch_flags(std::string_view bytes) { LaunchFlags(split(bytes, '\n')).needless(); }

// What a program writes to TL_PROGRESS_FILE.
void read_progress(std::string_view bytes) {
  const RankFolder folder;
  ProgressReader reader(folder);
  File::create(folder.progress()).write(bytes);
  if (!reader.take_news()) throw InputError("no whole line");
}

}  // namespace

Readers readers_of_user_input() {
  return {{"adapter-config", read_adapter_config},
          {"job-file", read_job_file},
          {"job-message", read_job_message},
          {"launch-flags", read_launch_flags},
          {"model-config", read_config_json},
          {"progress", read_progress},
          {"records", read_records},
          {"safetensors", read_safetensors},
          {"token-file", read_token_file},
          {"tokenizer", read_tokenizer},
          {"upload", read_upload},
          {"weight-index", read_weight_index}};
}

}  // namespace tlcoord::test
