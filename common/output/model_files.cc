#include "common/output/model_files.h"

#include <fnmatch.h>

#include "common/data/chat_setup.h"
#include "common/data/model_tokenizer.h"
#include "common/model/model_config.h"
#include "common/output/output_folder.h"
#include "common/spec/job_model.h"
#include "proto/job/data.proto.h"
#include "proto/job/model.proto.h"

namespace tlcoord {
namespace {

constexpr int64_t kMaxFileBytes = 128 << 20;
constexpr const char* kGenerationConfig = "generation_config.json";

const std::vector<const char*> kOfTokenizer = {"tokenizer_config.json",
                                               "special_tokens_map.json",
                                               "added_tokens.json",
                                               "tokenizer.model*",
                                               "tekken.json",
                                               "vocab.json",
                                               "merges.txt"};
const std::vector<const char*> kOfModel = {kGenerationConfig, "licen[cs]e*", "notice*", "use_policy*",
                                           "copying*"};

// Does not replace entries that `files` already has.
void add_matches(const fs::path& folder, const std::vector<const char*>& patterns, ModelFiles& files) {
  for (const std::string& name : list_folder(folder)) {
    const auto matches = [&](const char* pattern) {
      return fnmatch(pattern, name.c_str(), FNM_CASEFOLD) == 0;
    };
    if (std::ranges::any_of(patterns, matches) && !files.contains(name) && !fs::is_directory(folder / name))
      files[name] = read_file(folder / name, kMaxFileBytes);
  }
}

void list_end_token(int32_t token, Json& config) {
  Json& listed = config["eos_token_id"];
  if (listed.empty()) listed = token;
  if (std::count(listed.begin(), listed.end(), token) > 0) return;
  if (!listed.is_array()) listed = Json::array({listed});
  listed.push_back(token);
}

void note_what_was_taught(const v1::Job& job, const TokenizerFile& teacher,
                          std::optional<int32_t> end_of_turn, ModelFiles& files) {
  const auto list_end_tokens = [&](Json& config) {
    list_end_token(teacher.required_end_token(), config);
    if (end_of_turn) list_end_token(*end_of_turn, config);
  };
  Json config = Json::parse(files.at("config.json"));
  if (job.model().path().empty() && !teacher.leading.empty() && member(config, "bos_token_id").is_null())
    config["bos_token_id"] = teacher.leading.front();
  if (files.contains(kGenerationConfig)) {
    std::string_view text = files.at(kGenerationConfig);
    Json generation = parse_json_object(text, kGenerationConfig);
    const Json before = generation;
    if (member(generation, "eos_token_id").is_null())
      generation["eos_token_id"] = member(config, "eos_token_id");
    list_end_tokens(generation);
    if (generation != before) files[kGenerationConfig] = generation.dump(2) + "\n";
  }
  list_end_tokens(config);
  files["config.json"] = config.dump(2) + "\n";
}

}  // namespace

TokenizerTexts tokenizer_files_of(const v1::Job& job) {
  const std::optional<fs::path> path = find_tokenizer(job);
  const std::string& chat_template = job.data().chat_template();
  if (!path && !chat_template.empty())
    throw JobError("data.chat_template",
                   "data.chat_template needs a tokenizer; set data.tokenizer, or remove it");
  if (!path) return {};
  TokenizerTexts files = read_tokenizer_files(*path);
  // An adapter knows the template that it was trained with, unless the job's own result has replaced it.
  if (!job.model().adapter().empty() && !is_job_output(job.output(), job.model().path()))
    add_chat_templates(job.model().adapter(), files);
  add_chat_templates(path->parent_path(), files);
  // A copy of the model's own tokenizer.json may lie elsewhere without its companions.
  const fs::path own = fs::path(job.model().path()) / "tokenizer.json";
  if (!job.model().path().empty() && own != *path && path_exists(own)) {
    TokenizerTexts of_model = read_tokenizer_files(own);
    if (of_model.at("tokenizer.json") == files.at("tokenizer.json")) {
      files.merge(of_model);
      add_chat_templates(job.model().path(), files);
    }
  }
  if (!chat_template.empty()) replace_chat_template(chat_template, *path, job.model().config_json(), files);
  return files;
}

ModelFiles collect_model_files(const v1::Job& job, const TokenizerFile* teacher,
                               std::optional<int32_t> end_of_turn) {
  ModelFiles files = tokenizer_files_of(job);
  const fs::path model = job.model().path();
  const std::optional<fs::path> tokenizer = find_tokenizer(job);
  if (tokenizer) add_matches(tokenizer->parent_path(), kOfTokenizer, files);
  if (!model.empty()) {
    const fs::path own = model / "tokenizer.json";
    const bool is_models =
        tokenizer ? path_exists(own) && read_text_file(own, kMaxFileBytes) == files.at("tokenizer.json")
                  : job.data().tokenizer() == "auto";
    if (is_models) add_matches(model, kOfTokenizer, files);
    if (is_models && !tokenizer) add_chat_templates(model, files);
    add_matches(model, kOfModel, files);
  } else if (tokenizer) {
    add_matches(tokenizer->parent_path(), {kGenerationConfig}, files);
  }
  files["config.json"] = exported_model_config(job.model(), export_dtype(job));
  if (teacher != nullptr) note_what_was_taught(job, *teacher, end_of_turn, files);
  return files;
}

}  // namespace tlcoord
