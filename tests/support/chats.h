#pragma once

#include <string>
#include <vector>

#include "tests/support/scratch.h"

namespace tlcoord::test {

// Turns that alternate between the user and the assistant.
inline Json turns(const std::vector<std::string>& contents) {
  Json messages = Json::array();
  for (const std::string& content : contents)
    messages.push_back({{"role", messages.size() % 2 == 0 ? "user" : "assistant"}, {"content", content}});
  return messages;
}

inline std::string chat_line(const std::vector<std::string>& contents) {
  return Json{{"messages", turns(contents)}}.dump() + "\n";
}

inline fs::path chat_template(const std::string& style) {
  return source_path("tests/chats/" + style + ".jinja");
}

// Writes a tokenizer with a template of tests/chats into the folder "tokenizer". Returns its tokenizer.json.
inline fs::path write_chat_tokenizer(const Scratch& scratch, const std::string& style) {
  const Json stated = json_in(golden("chats.json")).at(style);
  scratch.write("tokenizer/tokenizer_config.json", stated["config"].dump());
  scratch.write("tokenizer/chat_template.jinja", contents(chat_template(style)));
  return scratch.write("tokenizer/tokenizer.json",
                       contents(golden("tokenizers") / (stated["tokenizer"].get<std::string>() + ".json")));
}

}  // namespace tlcoord::test
