#include "common/tokenizer/tokenizer_file.h"

#include "common/base/hash.h"

namespace tlcoord {
namespace {

constexpr int64_t kMaxTokenizerBytes = 128 << 20;
constexpr std::array kCompanionNames = {"tokenizer_config.json", "special_tokens_map.json",
                                        "added_tokens.json"};

class Parser {
 public:
  Parser(const fs::path& path, const TokenizerTexts& files, const std::string& model_config)
      : path_(path),
        files_(files),
        json_(parse_json_object(files.at("tokenizer.json"), path.string())),
        model_config_(parse_json_object(model_config, "config.json")),
        companions_(path.parent_path(), files, model_config_) {}

  TokenizerFile parse() {
    const Json& model = member(json_, "model");
    const Json& type = member(model, "type");
    if (!type.is_null() && type != "BPE") components_.unsupported("model.type", type);
    if (!member(model, "vocab").is_object() || !member(model, "merges").is_array())
      components_.refuse("it has no model.vocab and model.merges, so it is not a BPE tokenizer.json");
    TextRules rules = components_.text_rules();
    if (const auto prefix = companions_.llama_prefix(); prefix && !rules.is_byte_level)
      rules.marks_after_added_tokens = prefix == TextRules::Prefix::kAlways;
    TokenizerFile file{path_, rules, Vocabulary(model, rules.is_byte_level, components_)};
    for (const auto& [token, id] : file.vocabulary.ids()) file.spellings[id] = token;
    read_added_tokens(file);
    file.end_token = find_end_token(file);

    // The end token is ours to append, to documents and not to prompts.
    const Template around = components_.read_template();
    if (!around.trailing.empty() && (around.trailing.size() > 1 || around.trailing[0] != file.end_token))
      components_.unsupported("a post_processor that appends other than the end token, as", around.trailing);
    file.leading = around.leading;

    file.decoding = components_.decoding();
    file.largest_id = file.end_token.value_or(0);
    for (const int32_t id : file.leading) file.largest_id = std::max(file.largest_id, id);
    for (const auto& [id, spelling] : file.spellings) file.largest_id = std::max(file.largest_id, id);
    file.json_checksum = checksum(files_.at("tokenizer.json"));
    const Json beside = {companions_.tokens(), file.end_token.value_or(-1),
                         companions_.llama_prefix() ? static_cast<int>(*companions_.llama_prefix()) : -1};
    file.checksum = checksum(beside.dump(), file.json_checksum);
    return file;
  }

 private:
  std::string content_of(const Json& token) const {
    const Json& content = member(token, "content");
    if (!content.is_string() || content == "") components_.refuse("an added token has no content");
    return content;
  }

  // Those of tokenizer.json and of the files beside it, by their text, each with its id.
  std::map<std::string, Json> all_added_tokens(const Vocabulary& vocabulary) const {
    std::map<std::string, Json> all;
    int64_t next_id = std::ssize(vocabulary.ids());
    for (const Json& token : member(json_, "added_tokens")) {
      all[content_of(token)] = token;
      next_id = std::max<int64_t>(next_id, components_.checked_id(member(token, "id")) + 1);
    }
    for (Json token : companions_.tokens()) {
      const std::string text = content_of(token);
      const bool is_known = all.contains(text);
      if (is_known && !(token.contains("id") && companions_.override_options())) continue;
      const std::optional<int32_t> known = is_known ? all[text]["id"].get<int32_t>() : vocabulary.find(text);
      const int64_t id = known ? *known : next_id++;
      if (token.contains("id") && token["id"] != id) {
        components_.refuse(fmt::format(
            "the files beside it give {} the id {}, and Transformers would give it {}; load the tokenizer "
            "with Transformers and save it again",
            excerpt(text), excerpt(token["id"]), id));
      }
      token["id"] = static_cast<uint64_t>(id);
      all[text] = token;
    }
    return all;
  }

  void read_added_tokens(TokenizerFile& file) {
    std::vector<AddedToken> raw;
    std::vector<AddedToken> normalised;
    for (const auto& [text, stated] : all_added_tokens(file.vocabulary)) {
      components_.require_unset(stated, "added_tokens", "single_word");
      AddedToken token{text, components_.checked_id(member(stated, "id")), member(stated, "lstrip") == true,
                       member(stated, "rstrip") == true};
      if (file.vocabulary.find(token.text).value_or(token.id) != token.id)
        components_.refuse(fmt::format("the added token {} has another id in model.vocab", excerpt(text)));
      added_ids_[token.text] = token.id;
      // LlamaTokenizer has no normalizer.
      const bool is_normalised =
          member(stated, "normalized") == true && !file.rules.marks_after_added_tokens.has_value();
      if (is_normalised) token.text = file.rules.normalise(token.text, true);
      file.spellings[token.id] = member(stated, "special") == true ? "" : token.text;
      (is_normalised ? normalised : raw).push_back(std::move(token));
    }
    file.raw_added = AddedTokens(std::move(raw));
    file.normalised_added = AddedTokens(std::move(normalised));
  }

  std::optional<int32_t> find_end_token(const TokenizerFile& file) const {
    for (const std::string& text : {companions_.end_token().value_or(""), std::string("<|endoftext|>")}) {
      if (added_ids_.contains(text)) return added_ids_.at(text);
      if (const std::optional<int32_t> id = file.vocabulary.find(text)) return id;
    }
    const Json& stated = member(model_config_, "eos_token_id");
    return stated.empty() ? std::nullopt : std::optional(components_.checked_id(stated.front()));
  }

  const fs::path& path_;
  const TokenizerTexts& files_;
  Json json_;
  Json model_config_;
  Companions companions_;
  Components components_{path_, json_};
  std::unordered_map<std::string, int32_t> added_ids_;
};

}  // namespace

int32_t TokenizerFile::required_end_token() const {
  if (end_token) return *end_token;
  throw InputError(
      "{}: it has no end token; set eos_token in a tokenizer_config.json beside it, or eos_token_id in the "
      "model's config",
      path.string());
}

TokenizerTexts read_tokenizer_files(const fs::path& path) {
  TokenizerTexts files = {{"tokenizer.json", read_text_file(path, kMaxTokenizerBytes)}};
  for (const char* name : kCompanionNames) {
    if (const fs::path beside = path.parent_path() / name; path_exists(beside))
      files[name] = read_text_file(beside, kMaxTokenizerBytes);
  }
  return files;
}

TokenizerFile parse_tokenizer(const fs::path& path, const TokenizerTexts& files,
                              const std::string& model_config) {
  return Parser(path, files, model_config).parse();
}

}  // namespace tlcoord
