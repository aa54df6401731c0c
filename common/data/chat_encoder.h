#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "common/data/chat_setup.h"
#include "common/data/json_lines.h"
#include "common/data/token_formats.h"
#include "common/tokenizer/tokenizer.h"

namespace tlcoord {

class PythonHelper;

// Turns chats into tokens. _helpers/chats.py renders them, in a process that starts at the first chat, and
// this class finds the counted tokens. All calls must come from one thread.
class ChatEncoder {
 public:
  enum Purpose { kToTrain, kToPrompt };

  // Without a tokenizer or a setup, it refuses any chat.
  ChatEncoder(const TokenizerFile* file, const ChatSetup* setup, Purpose purpose = kToTrain);
  ChatEncoder(const ChatEncoder&) = delete;
  ChatEncoder& operator=(const ChatEncoder&) = delete;
  ~ChatEncoder();

  // Appends the chat's sequences to `tokens`, and a span for each counted turn to `spans`. A turn extends
  // the sequence before it if its rendering starts with that sequence, and otherwise starts a new one.
  void encode(const JsonLine& row, std::vector<int32_t>& tokens, std::vector<CountedSpan>& spans);
  // For kToPrompt: the tokens of the chat and the generation prompt.
  std::vector<int32_t> encode_prompt(const JsonLine& row);

  // Known after the first chat.
  std::optional<int32_t> end_of_turn() const { return end_of_turn_; }

 private:
  using Tokens = std::vector<int32_t>;
  using TurnHandler = std::function<void(const Tokens& prompt, Tokens& answered)>;

  void start();
  void find_end_of_turn(const Json& endings);
  void render(const JsonLine& row, const TurnHandler& on_turn);
  Tokens tokens_of(std::string_view text);
  void cut_after_turn(Tokens& answered, size_t begin) const;

  const TokenizerFile* file_;
  const ChatSetup* setup_;
  Purpose purpose_;
  std::optional<Tokenizer> tokenizer_;
  std::unique_ptr<PythonHelper> helper_;
  std::optional<int32_t> end_of_turn_;
  Tokens trailer_;  // what the template writes after the last turn's end, such as a newline
};

}  // namespace tlcoord
