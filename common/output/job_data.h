#pragma once

// How a job's model and data are found. The prepare step does it, and so do `tlcoord plan` and `tlcoord run`,
// which need the answers before any worker exists.

#include <set>

#include "common/data/chat_setup.h"
#include "common/data/datasets.h"
#include "common/output/run_record.h"
#include "common/tokenizer/tokenizer_file.h"
#include "proto/forward.h"
#include "proto/model.proto.h"

namespace tlcoord {

// A folder that stands in for the job's own model.
struct TrainedModel {
  fs::path folder;   // empty: the job's own model is used
  int64_t step = 0;  // 0: unknown
};

// Evaluating and generating take the model that was trained in the job's output. Training takes the config
// and the tokenizer from its checkpoint if the base model is gone.
TrainedModel find_trained_model(const v1::Job& job, const EarlierRun& earlier);

// The job with its model's config.json, and with `trained`, unless that is empty, as its model's folder.
v1::Job with_model_from(v1::Job job, const fs::path& trained);

// The job with the data.chat_date of the run in its output, else today's, unless it states one.
v1::Job with_chat_date(v1::Job job, const EarlierRun& earlier);

// A job's data files and its tokenizer.
class JobData {
 public:
  // `job` comes from with_model_from.
  JobData(const v1::Job& job, const fs::path& cache_folder, const Notify& notify, Notify on_progress);

  const TokenCache& cache() const { return cache_; }
  // Tokenises and checks every file.
  v1::Inputs admit() const;
  // The job's data.sequence_length, else that of the run that it resumes, else the longest example's.
  // Tokenises only the files that have examples or chats.
  int sequence_length(const EarlierRun& earlier) const;
  // Whether any file has examples or chats, rather than documents.
  bool has_any_examples() const;
  // The tokenizer whose EOS token was added to the training data, or null.
  const TokenizerFile* teacher() const { return teaches_end_token_ ? &*tokenizer_ : nullptr; }
  // The token that ends an answer, if the admitted `files` have chats.
  std::optional<int32_t> end_of_turn(const Corpus::Files& files) const;
  bool has_text() const { return files_.any(&DataFile::is_text); }

 private:
  void check_prepared_chats(const DataFile& file) const;
  void look_at_first_rows(const std::vector<DataFile>& files, const Notify& notify);
  bool has_examples(const std::vector<DataFile>& files) const;
  int32_t document_end() const;
  Corpus::Files admit(const std::vector<DataFile>& files) const;

  const v1::Job& job_;
  v1::Architecture model_;
  Notify on_progress_;
  TokenCache cache_;
  InputFiles files_;
  std::optional<TokenizerFile> tokenizer_;  // none: texts are read as bytes
  std::optional<ChatSetup> chat_;           // with the tokenizer
  std::set<fs::path> with_examples_;        // of each entry that has examples or chats, at least one file
  bool teaches_end_token_ = false;
};

}  // namespace tlcoord
