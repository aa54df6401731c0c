#pragma once

#include <map>
#include <string>

#include "common/tokenizer/tokenizer_file.h"
#include "proto/forward.h"

namespace tlcoord {

inline constexpr const char* kChatTemplateName = "chat_template.jinja";

// All that turns a chat into text, and that chooses its counted tokens.
struct ChatSetup {
  // `files` has the tokenizer's files with its chat templates. A fault in those is kept as `problem`, since
  // it matters only once there is a chat.
  ChatSetup(const TokenizerTexts& files, const TokenizerFile& tokenizer, const v1::Data& data);

  uint64_t template_checksum() const;
  uint64_t checksum() const;  // of the template, the date and loss_on; never 0

  std::string name;                              // for messages
  std::map<std::string, std::string> templates;  // "default", and perhaps "tool_use"
  std::map<std::string, std::string> special_tokens;
  std::string date;
  int loss_on;  // a v1::LossOn
  std::string problem;
};

// Adds the chat templates that lie in `folder`, unless `files` has some already.
void add_chat_templates(const fs::path& folder, TokenizerTexts& files);
// Makes the Jinja file at `path` the only chat template among the files of the tokenizer at `tokenizer`.
void replace_chat_template(const fs::path& path, const fs::path& tokenizer, const std::string& model_config,
                           TokenizerTexts& files);

// The local date, as YYYY-MM-DD.
std::string todays_date();

}  // namespace tlcoord
