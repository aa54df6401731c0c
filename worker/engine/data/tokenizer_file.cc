#include "worker/engine/data/tokenizer_file.h"

#include <utf8proc.h>

#include <unordered_map>

#include "common/base/hash.h"
#include "common/base/json.h"
#include "common/base/text.h"

namespace tlcoord {
namespace {

constexpr int64_t kMaxTokenizerBytes = 128 << 20;
constexpr std::array kCompanions = {"tokenizer_config.json", "special_tokens_map.json"};

// Byte-level vocabularies spell each byte as a visible character.
std::array<std::string, 256> byte_spellings() {
  std::array<std::string, 256> spellings;
  int32_t next_stand_in = 256;
  for (int32_t byte = 0; byte < 256; ++byte) {
    const bool is_visible = (byte >= 33 && byte <= 126) || (byte >= 161 && byte != 173);
    std::array<uint8_t, 4> encoded{};
    const auto length = utf8proc_encode_char(is_visible ? byte : next_stand_in++, encoded.data());
    spellings[byte].assign(encoded.begin(), encoded.begin() + length);
  }
  return spellings;
}

class Parser {
 public:
  Parser(const fs::path& path, const ModelFiles& files)
      : path_(path), files_(files), json_(parse_json_object(files.at("tokenizer.json"), path.string())) {}

  TokenizerFile parse(const std::string& model_config) {
    refuse_other_components();
    TokenizerFile file{.path = path_};
    for (const auto& [token, id] : member(model(), "vocab").items()) ids_[token] = checked_id(id);
    const std::array<std::string, 256> spellings = byte_spellings();
    for (size_t byte = 0; byte < spellings.size(); ++byte)
      file.byte_ids[byte] = ids_.contains(spellings[byte]) ? ids_[spellings[byte]] : -1;
    for (const Json& merge : member(model(), "merges")) add_merge(merge, file.merges);
    for (const Json& token : member(json_, "added_tokens")) {
      for (const char* option : {"lstrip", "rstrip", "single_word"})
        require_unset(token, "added_tokens", option);
      const Json& content = member(token, "content");
      if (!content.is_string() || content == "") refuse("an added token has no content");
      file.added.push_back({content, checked_id(member(token, "id")), member(token, "normalized") == true});
      ids_[content] = file.added.back().id;
    }
    file.end_token = find_end_token(model_config);
    file.fingerprint = checksum(files_.at("tokenizer.json"), file.end_token);
    return file;
  }

 private:
  const Json& model() const { return member(json_, "model"); }

  [[noreturn]] void refuse(std::string_view problem) const {
    throw InputError("{}: {}", path_.string(), printable(problem));
  }

  [[noreturn]] void unsupported(std::string_view what, const Json& value) const {
    refuse(fmt::format(
        "{} {} is not supported; this release reads GPT-2's byte-level BPE. Tokenise the data yourself and "
        "give it as uint16 or uint32",
        what, value.dump().substr(0, 80)));
  }

  void require_unset(const Json& object, std::string_view where, const char* key) const {
    const Json& value = member(object, key);
    if (!value.is_null() && value != false && value != "" && value != 0)
      unsupported(fmt::format("{}.{}", where, key), value);
  }

  void refuse_other_components() const {
    const Json& type = member(model(), "type");
    if (!type.is_null() && type != "BPE") unsupported("model.type", type);
    if (!member(model(), "vocab").is_object() || !member(model(), "merges").is_array()) {
      refuse("it has no model.vocab and model.merges, so it is not a BPE tokenizer.json");
    }
    for (const char* option :
         {"dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback", "ignore_merges"}) {
      require_unset(model(), "model", option);
    }
    require_unset(member(json_, "normalizer"), "normalizer", "type");

    const Json& splitter = member(json_, "pre_tokenizer");
    if (member(splitter, "type") != "ByteLevel") unsupported("pre_tokenizer.type", member(splitter, "type"));
    require_unset(splitter, "pre_tokenizer", "add_prefix_space");
    if (member(splitter, "use_regex") == false) unsupported("pre_tokenizer.use_regex", false);

    const Json& post = member(json_, "post_processor");
    const bool adds_nothing =
        post.is_null() || member(post, "type") == "ByteLevel" ||
        (member(post, "type") == "TemplateProcessing" && member(post, "single").size() == 1);
    if (!adds_nothing) unsupported("a post_processor that adds tokens, of type", member(post, "type"));
  }

  int32_t checked_id(const Json& id) const {
    if (!id.is_number_unsigned() || id > INT32_MAX)
      refuse(fmt::format("{} is not a token id", id.dump().substr(0, 80)));
    return id;
  }

  void add_merge(const Json& merge, Merges& merges) const {
    std::vector<std::string> pair;
    if (merge.is_string()) pair = split(merge.get<std::string>(), ' ');
    if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string())
      pair = {merge[0], merge[1]};
    if (pair.size() != 2 || !ids_.contains(pair[0]) || !ids_.contains(pair[1]) ||
        !ids_.contains(pair[0] + pair[1])) {
      refuse(fmt::format("the merge {} does not join two tokens of the vocabulary into a third",
                         merge.dump().substr(0, 80)));
    }
    merges.add(ids_.at(pair[0]), ids_.at(pair[1]), ids_.at(pair[0] + pair[1]));
  }

  int32_t find_end_token(const std::string& model_config) const {
    for (const char* name : kCompanions) {
      if (!files_.contains(name)) continue;
      const Json companion = parse_json_object(files_.at(name), (path_.parent_path() / name).string());
      const Json& stated = member(companion, "eos_token");
      const Json& text = stated.is_object() ? member(stated, "content") : stated;
      if (text.is_string() && ids_.contains(text)) return ids_.at(text);
    }
    if (ids_.contains("<|endoftext|>")) return ids_.at("<|endoftext|>");
    const Json stated = member(parse_json_object(model_config, "config.json"), "eos_token_id");
    if (stated.empty())
      refuse(
          "it has no end token; set eos_token in a tokenizer_config.json beside it, or eos_token_id in the "
          "model's config");
    return checked_id(stated.front());
  }

  const fs::path& path_;
  const ModelFiles& files_;
  Json json_;
  std::unordered_map<std::string, int32_t> ids_;
};

}  // namespace

ModelFiles read_tokenizer_files(const fs::path& path) {
  ModelFiles files = {{"tokenizer.json", read_text_file(path, kMaxTokenizerBytes)}};
  for (const char* name : kCompanions) {
    if (const fs::path beside = path.parent_path() / name; path_exists(beside))
      files[name] = read_text_file(beside, kMaxTokenizerBytes);
  }
  return files;
}

TokenizerFile parse_tokenizer(const fs::path& path, const ModelFiles& files,
                              const std::string& model_config) {
  return Parser(path, files).parse(model_config);
}

}  // namespace tlcoord
