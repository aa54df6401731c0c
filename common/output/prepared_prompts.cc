#include "common/output/prepared_prompts.h"

#include <algorithm>
#include <array>
#include <utility>

#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/data/chat_encoder.h"
#include "common/data/model_tokenizer.h"
#include "common/data/rows.h"
#include "common/output/claims.h"
#include "common/output/model_files.h"
#include "common/spec/output_names.h"
#include "proto/job/data.proto.h"
#include "proto/job/generate.proto.h"
#include "proto/job/model.proto.h"

namespace tlcoord {
namespace {

constexpr int64_t kMaxRecordBytes = 4096;
constexpr size_t kWriteBytes = 1 << 20;

fs::path copy_of(const v1::Job& job) { return fs::path(job.output()) / kClaimsFolder / "generate-prompts"; }
// Says how the copy was made.
fs::path record_of(const v1::Job& job) { return fs::path(job.output()) / kClaimsFolder / "generate-inputs"; }

// JSONL, unless its name says otherwise.
DataFile stated_file(const v1::Job& job) {
  const fs::path path = job.generate().prompts();
  const bool is_named =
      std::ranges::any_of(std::array{".json", ".csv", ".tsv", ".parquet"}, [&](const char* extension) {
        const fs::path name = to_lower(path.filename().string());
        return name.extension() == extension ||
               (name.stem().extension() == extension && is_converted({path, FileFormat::kJsonl}));
      });
  return {path, detect_format(path, is_named ? v1::DATA_FORMAT_AUTO : v1::DATA_FORMAT_JSONL, 0)};
}

// As in training, a chat goes before a lone `prompt`, which many datasets have beside it.
bool is_chat(const JsonLine& row) {
  const bool is_example = row["prompt"].is_string() && row["completion"].is_string();
  return !is_example && !row.has("tokens") && chat_key_of(row) != nullptr;
}

bool ends_with_answer(const JsonLine& row) {
  const Json& turns = row[chat_key_of(row)];
  return turns.is_array() && turns.size() > 1 &&
         (member(turns.back(), "role") == "assistant" || member(turns.back(), "from") == "gpt");
}

bool needs_copy(const DataFile& file, const Notify& on_progress) {
  if (is_converted(file)) return true;
  for (RowReader rows(file); rows.advance();) {
    on_progress("reading " + file.path.string());
    if (is_chat(rows.parse())) return true;
  }
  return false;
}

// A job that resumes its completions must render the same prompts.
v1::Data with_earlier_date(const v1::Job& job) {
  v1::Data data = job.data();
  if (!data.chat_date().empty() || job.is_fresh() || !path_exists(record_of(job)) ||
      !path_exists(fs::path(job.output()) / kCompletionsName))
    return data;
  const Json record = Json::parse(read_file(record_of(job), kMaxRecordBytes), nullptr, false);
  if (member(record, "chat_date").is_string()) data.set_chat_date(record["chat_date"]);
  return data;
}

class PromptCopier {
 public:
  PromptCopier(const v1::Job& job, const Notify& notify) : job_(job), notify_(notify) {}

  // Returns the record.
  Json copy(const DataFile& file, File& out, const Notify& on_progress) {
    RunningChecksum sum;
    std::string text;
    const auto flush = [&] {
      sum.add(text);
      out.write(text);
      text.clear();
    };
    int64_t next_line = 1;
    for (RowReader rows(file); rows.advance(); ++next_line) {
      on_progress("reading " + file.path.string());
      for (; next_line < rows.line(); ++next_line) text += '\n';
      text += converted(rows.parse()) + "\n";
      if (text.size() >= kWriteBytes) flush();
    }
    flush();
    Json record = {{"checksum", to_hex(sum.value())}};
    if (chats_) record.update({{"end_of_turn", *chats_->end_of_turn()}, {"chat_date", setup_->date}});
    return record;
  }

 private:
  std::string converted(const JsonLine& row) {
    if (!is_chat(row)) return Json::parse(row.json()).dump();
    if (ends_with_answer(row) && !std::exchange(has_told_, true))
      notify_(row.place() + " ends with an answer; such answers are left out, and the model writes its own");
    if (!chats_) start_chats();
    return Json{{"tokens", chats_->encode_prompt(row)}}.dump();
  }

  void start_chats() {
    if (const std::optional<fs::path> path = find_tokenizer(job_)) {
      const TokenizerTexts files = tokenizer_files_of(job_);
      tokenizer_ = parse_tokenizer(*path, files, job_.model().config_json());
      setup_.emplace(files, *tokenizer_, with_earlier_date(job_));
    }
    chats_.emplace(tokenizer_ ? &*tokenizer_ : nullptr, setup_ ? &*setup_ : nullptr, ChatEncoder::kToPrompt);
  }

  const v1::Job& job_;
  const Notify& notify_;
  std::optional<TokenizerFile> tokenizer_;
  std::optional<ChatSetup> setup_;
  std::optional<ChatEncoder> chats_;
  bool has_told_ = false;
};

}  // namespace

void prepare_prompts(const v1::Job& job, v1::Preparation& result, const Notify& notify,
                     const Notify& on_progress) {
  const DataFile file = stated_file(job);
  if (!needs_copy(file, on_progress)) return;
  make_folders(copy_of(job).parent_path());
  Json record;
  replace_file(copy_of(job),
               [&](File& draft) { record = PromptCopier(job, notify).copy(file, draft, on_progress); });
  write_file_atomically(record_of(job), record.dump());
  result.set_inputs_checksum(checksum(record.dump()));
  if (record.contains("chat_date"))
    result.mutable_settled()->mutable_data()->set_chat_date(record["chat_date"]);
}

PromptsFile find_prompts(const v1::Job& job, const v1::Preparation& preparation) {
  const DataFile stated = stated_file(job);
  if (preparation.inputs_checksum() == 0) return {stated, stated};
  const std::string text = read_file(record_of(job), kMaxRecordBytes);
  if (checksum(text) != preparation.inputs_checksum())
    throw InputError("another job has taken over {}", job.output());
  PromptsFile file{stated, {copy_of(job), FileFormat::kJsonl}};
  if (const Json record = Json::parse(text); record.contains("end_of_turn"))
    file.end_of_turn = record["end_of_turn"];
  return file;
}

}  // namespace tlcoord
