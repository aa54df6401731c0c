#include "common/output/job_data.h"

#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/data/model_tokenizer.h"
#include "common/data/rows.h"
#include "common/model/model_config.h"
#include "common/output/model_files.h"
#include "common/output/output_folder.h"
#include "common/spec/job_check.h"
#include "common/spec/model_keys.h"
#include "common/spec/names.h"
#include "common/tokenizer/decode.h"
#include "common/weights/export.h"
#include "common/weights/hugging_face.h"
#include "common/weights/lora_run.h"
#include "common/weights/lora_weights.h"
#include "proto/job/data.proto.h"
#include "proto/job/model.proto.h"

namespace tlcoord {
namespace {

bool base_is_gone(const v1::Job& job) {
  if (!job.model().name().empty()) return job.model().files().empty();  // see find_hub_model
  const fs::path base = job.model().path();
  return !base.empty() && !(has_pretrained_weights(base) && path_exists(base / "config.json"));
}

// Whether the run started from this base model, going by its name alone. Checkpoints of early releases do not
// record that.
bool started_from(const RunRecord& run, const v1::ModelSource& base) {
  return run.settings.contains(kModelPathKey) ? run.settings.at(kModelPathKey) == model_identity(base)
                                              : !run.identity.initial_weights.empty();
}

void require_same_adapter(const v1::Job& job, const RunRecord& run) {
  const std::string& adapter = job.model().adapter();
  if (adapter.empty()) return;
  v1::ModelSource model;
  model.set_config_json(run.config_json);
  const std::string given = to_hex(open_adapter(adapter, parse_model_config(model).architecture).fingerprint);
  if (run.settings.contains(kInitialAdapterKey) && run.settings.at(kInitialAdapterKey) == given) return;
  throw InputError(
      "{} holds a training run that did not start from model.adapter, {}; choose another output for it",
      job.output(), adapter);
}

void require_same_model(const v1::Job& job, const RunRecord& run) {
  require_same_adapter(job, run);
  if (base_is_gone(job) && started_from(run, job.model())) return;
  if (run.settings.contains(kModelRevisionKey) && started_from(run, job.model()))
    return;  // a commit never changes
  const v1::ModelSource model = with_model_from(job, {}).model();
  RunRecord given = run;
  given.config_json = model.config_json();
  given.identity.initial_weights =
      model.path().empty()
          ? ""
          : to_hex(PretrainedWeights(model.path(), parse_model_config(model).architecture).fingerprint());
  const std::vector<std::string> differences = identity_differences(run, given, true);
  if (differences.empty()) return;
  throw InputError("{} holds a training run with {}; choose another output for this model", job.output(),
                   join(differences, ", and "));
}

bool lies_in_output(const v1::Job& job, const std::string& path) {
  return !path.empty() && is_visible(path) &&
         is_job_output(fs::weakly_canonical(job.output()), fs::weakly_canonical(path));
}

// A LoRA run's adapter comes first, since the merged model has rounded weights.
fs::path choose_export(const v1::Job& job) {
  fs::path model = fs::path(job.output()) / kModelName;
  fs::path adapter = fs::path(job.output()) / kAdapterName;
  const bool has_base = !job.model().path().empty() && !base_is_gone(job);
  const bool takes_merged = holds_our_export(model) && job.model().adapter().empty();
  if (takes_merged && !(has_base && holds_our_export(adapter))) return model;
  if (has_base && holds_our_export(adapter)) return adapter;
  throw InputError("the adapter that was trained in {} needs both {} and its base model, {}; put them back",
                   job.output(), adapter.string(), job.model().path());
}

PreparedHeader prepared_header_of(const DataFile& file) {
  return read_prepared_header(file.path, MappedFile(file.path).bytes());
}

// The document mask would cut such a record apart. The first rows tell, since a file's rows are made alike.
void refuse_inner_ends(const DataFile& file, const std::string& end_text) {
  constexpr int kRows = 100;
  if (!file.has_records()) return;
  RowReader rows(file);
  for (int count = 0; count < kRows && rows.advance(); ++count) {
    const JsonLine row = rows.parse();
    if (kind_of(row) != RowKind::kDocument) return;
    const std::string_view text = trim(row.text("text"));
    const size_t end = text.find(end_text, 1);  // at the start it stands for BOS
    if (end == std::string_view::npos || end + end_text.size() == text.size()) continue;
    row.refuse(
        fmt::format("its text has {} within it, where data.document_mask would cut it apart; give chats as "
                    "'messages', or remove that key",
                    end_text));
  }
}

}  // namespace

TrainedModel find_trained_model(const v1::Job& job, const EarlierRun& earlier) {
  if (task_of(job).trains) {
    const bool needs_it =
        earlier.has_checkpoint() && base_is_gone(job) && started_from(earlier.of_checkpoint, job.model());
    if (needs_it && is_lora_run(earlier.manifest.settings)) {
      throw InputError(
          "a LoRA run saves only its adapter, and the base model is no longer in {}; put it back to resume",
          job.model().path());
    }
    return needs_it ? TrainedModel{earlier.checkpoint, earlier.manifest.step} : TrainedModel();
  }
  // If model.path or model.adapter points into the output folder, the user has chosen that very model.
  if (lies_in_output(job, job.model().path()) || lies_in_output(job, job.model().adapter())) return {};
  if (earlier.has_checkpoint() && earlier.manifest.step > earlier.exported_step()) {
    require_same_model(job, earlier.of_checkpoint);
    return {earlier.checkpoint, earlier.manifest.step};
  }
  if (earlier.has_model) {
    if (earlier.of_folder) require_same_model(job, *earlier.of_folder);
    return {choose_export(job), earlier.exported_step()};
  }
  if (!earlier.has_metrics) return {};
  throw InputError(
      "the training run in {} has left no model; train first, or choose another output to use the untrained "
      "one",
      job.output());
}

v1::Job with_model_from(v1::Job job, const fs::path& trained) {
  v1::ModelSource& model = *job.mutable_model();
  if (!trained.empty()) {
    // An adapter's folder has a tokenizer, but no config.json.
    if (!path_exists(trained / kAdapterConfigName)) {
      model.clear_config_json();
    } else if (model.config_json().empty()) {
      model.set_config_json(read_model_config(model.path()));
    }
    model.set_path(trained);
    if (job.data().tokenizer() == "auto" && !find_tokenizer(job) && !has_unreadable_tokenizer(job))
      job.mutable_data()->set_tokenizer("bytes");  // as it was trained
  }
  if (model.config_json().empty()) model.set_config_json(read_model_config(model.path()));
  return job;
}

v1::Job with_chat_date(v1::Job job, const EarlierRun& earlier) {
  if (!job.data().chat_date().empty()) return job;
  const RunRecord& run =
      earlier.of_folder && !earlier.has_checkpoint() ? *earlier.of_folder : earlier.of_checkpoint;
  const auto found = run.settings.find(kChatDateKey);
  if (found != run.settings.end()) {
    job.mutable_data()->set_chat_date(found->second);
  } else if (task_of(job).reads_datasets) {  // prepare_prompts has a record of its own to try first
    job.mutable_data()->set_chat_date(todays_date());
  }
  return job;
}

JobData::JobData(const v1::Job& job, const fs::path& cache_folder, const Notify& notify, Notify on_progress)
    : job_(job),
      model_(parse_model_config(job.model()).architecture),
      on_progress_(std::move(on_progress)),
      cache_(cache_folder, model_.vocab_size()),
      files_(find_input_files(job, model_.vocab_size(), std::bind_front(is_job_output, job.output()), notify,
                              on_progress_)) {
  look_at_first_rows(files_.training, notify);
  look_at_first_rows(files_.validation, notify);
  const std::optional<fs::path> path = find_tokenizer(job);
  if (!path) {
    if (has_text()) accept_bytes(job, model_.vocab_size(), notify);
    return;
  }
  on_progress_("reading " + path->string());
  const TokenizerTexts texts = tokenizer_files_of(job);
  const auto is_prepared = [](const DataFile& file) { return file.format == FileFormat::kPrepared; };
  const uint64_t own = checksum(texts.at("tokenizer.json"));
  for (const std::vector<DataFile>* files : {&files_.training, &files_.validation}) {
    for (const DataFile& file : *files) {
      if (!is_prepared(file) || prepared_header_of(file).tokenizer_checksum == own) continue;
      throw InputError(
          "{} was not made with {}; tokenise again, or set data.tokenizer to what it was made with",
          file.path.string(), path->string());
    }
  }
  if (!has_text() && !files_.any(is_prepared)) return;
  tokenizer_ = parse_tokenizer(*path, texts, job.model().config_json());
  tokenizer_->required_end_token();
  chat_.emplace(texts, *tokenizer_, job.data());
  for (const std::vector<DataFile>* files : {&files_.training, &files_.validation}) {
    for (const DataFile& file : *files) check_prepared_chats(file);
  }
  teaches_end_token_ = std::ranges::any_of(
      files_.training, [&](const DataFile& file) { return file.is_text() || is_prepared(file); });
}

// The rows under one entry are all documents or all examples, so its first row stands for the others.
void JobData::look_at_first_rows(const std::vector<DataFile>& files, const Notify& notify) {
  std::set<int> known_entries;
  for (const DataFile& file : files) {
    if (file.format == FileFormat::kPrepared && prepared_header_of(file).examples > 0)
      with_examples_.insert(file.path);
    if (!file.has_records() || known_entries.contains(file.entry)) continue;
    on_progress_("reading " + file.path.string());
    RowReader rows(file);
    if (!rows.advance()) continue;
    known_entries.insert(file.entry);
    const JsonLine row = rows.parse();
    const RowKind kind = kind_of(row);
    if (kind != RowKind::kDocument) with_examples_.insert(file.path);
    if (const char* key = chat_key_of(row); key != nullptr && kind != RowKind::kChat) {
      notify(fmt::format(
          "warning: {} has '{}' as well as '{}', so it is not read as a chat; remove one of the two",
          row.place(), kind == RowKind::kDocument ? "text" : "completion", key));
    }
  }
}

bool JobData::has_examples(const std::vector<DataFile>& files) const {
  return std::ranges::any_of(files, [&](const DataFile& file) { return with_examples_.contains(file.path); });
}

void JobData::check_prepared_chats(const DataFile& file) const {
  if (file.format != FileFormat::kPrepared) return;
  const TokenLayout layout = read_prepared_layout(file.path, MappedFile(file.path).bytes());
  if (!layout.has_chats()) return;
  if (layout.chats.template_checksum != chat_->template_checksum()) {
    throw InputError(
        "{} was made with another chat template; tokenise again, or set data.chat_template to that one",
        file.path.string());
  }
  if (layout.chats.loss_on != chat_->loss_on) {
    throw InputError("{} was made with --loss-on {}; tokenise again, or set data.loss_on to that",
                     file.path.string(), name_of(static_cast<v1::LossOn>(layout.chats.loss_on)));
  }
}

std::optional<int32_t> JobData::end_of_turn(const Corpus::Files& files) const {
  for (const v1::InputFile& file : files) {
    if (const TokenLayout layout = cache_.layout(file); layout.has_chats()) return layout.chats.end_of_turn;
  }
  return std::nullopt;
}

Corpus::Files JobData::admit(const std::vector<DataFile>& files) const {
  Corpus::Files admitted;
  for (const DataFile& file : files) {
    admitted.Add(
        cache_.admit(file, tokenizer_ ? &*tokenizer_ : nullptr, on_progress_, chat_ ? &*chat_ : nullptr));
    admitted.rbegin()->set_entry(file.entry);
  }
  return admitted;
}

v1::Inputs JobData::admit() const {
  v1::Inputs inputs;
  *inputs.mutable_training() = admit(files_.training);
  *inputs.mutable_validation() = admit(files_.validation);
  if (job_.data().loss_on() != v1::LOSS_ON_ASSISTANT && !end_of_turn(inputs.training()) &&
      !end_of_turn(inputs.validation())) {
    throw JobError("data.loss_on",
                   "data.loss_on chooses among a chat's turns, but the data has no chats; remove it");
  }
  if (job_.data().document_mask()) inputs.set_document_end(document_end());
  return inputs;
}

int32_t JobData::document_end() const {
  const auto has_documents = [&](const DataFile& file) {
    if (!file.has_records()) return !has_examples({file});
    RowReader rows(file);
    return rows.advance() && kind_of(rows.parse()) == RowKind::kDocument;
  };
  if (!files_.any(has_documents)) {
    throw JobError("data.document_mask",
                   "data.document_mask is for documents, and chats and examples never attend to each other "
                   "anyway; remove it");
  }
  if (tokenizer_) {
    const int32_t end = tokenizer_->required_end_token();
    const std::string end_text = text_of_token(*tokenizer_, end);
    for (const std::vector<DataFile>* files : {&files_.training, &files_.validation}) {
      for (const DataFile& file : *files) refuse_inner_ends(file, end_text);
    }
    return end;
  }
  if (files_.any(&DataFile::is_text))
    throw JobError("data.document_mask",
                   "data.document_mask needs an EOS token to end each document, and text that is read as "
                   "bytes has none; set data.tokenizer");
  if (const std::optional<fs::path> path = find_tokenizer(job_))
    return parse_tokenizer(*path, tokenizer_files_of(job_), job_.model().config_json()).required_end_token();
  const std::vector<int32_t> stated = stated_end_tokens(job_.model());
  if (stated.size() == 1) return stated.front();
  throw JobError("data.document_mask",
                 "data.document_mask needs the token that ends each document; set data.tokenizer, or give "
                 "the model one eos_token_id");
}

bool JobData::has_any_examples() const { return !with_examples_.empty(); }

int JobData::sequence_length(const EarlierRun& earlier) const {
  if (job_.data().sequence_length() != 0) return job_.data().sequence_length();
  if (task_of(job_).trains && earlier.has_checkpoint()) return earlier.manifest.identity.sequence_length;
  const int usual = default_sequence_length(model_.max_positions());
  if (!has_examples(!files_.training.empty() ? files_.training : files_.validation)) return usual;
  int64_t longest = 0;
  for (const std::vector<DataFile>* files : {&files_.training, &files_.validation}) {
    if (files->empty()) continue;
    if (!has_examples(*files)) {
      longest = std::max<int64_t>(longest, usual);
      continue;
    }
    const auto groups_of = files == &files_.training ? training_groups : validation_groups;
    for (const Corpus::Files& group : groups_of(job_.data(), admit(*files)))
      longest = std::max(longest, Corpus("data", group, cache_).longest_example().value_or(usual));
  }
  return static_cast<int>(std::min<int64_t>(longest, model_.max_positions()));
}

}  // namespace tlcoord
