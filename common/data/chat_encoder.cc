#include "common/data/chat_encoder.h"

#include <algorithm>
#include <span>

#include "common/base/python_helper.h"
#include "common/base/text.h"
#include "common/tokenizer/decode.h"
#include "proto/job/data.proto.h"

namespace tlcoord {
namespace {

constexpr size_t kMaxRowBytes = 16 << 20;
// Of one chunk, which has about 1 MiB of rows.
constexpr size_t kMaxTokens = 64 << 20;

size_t common_length(std::span<const int32_t> a, std::span<const int32_t> b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

bool is_blank(const TokenizerFile& file, int32_t token) { return trim(text_of_token(file, token)).empty(); }

// The EOS token if it is among `tokens`, else the first special token, else the first added one.
std::optional<int32_t> choose_end_token(const TokenizerFile& file, std::span<const int32_t> tokens) {
  if (file.end_token && std::ranges::count(tokens, *file.end_token) > 0) return file.end_token;
  for (const int32_t token : tokens) {
    if (is_special_token(file, token)) return token;
  }
  for (const int32_t token : tokens) {
    if (find_added_token(file, token) != nullptr && !is_blank(file, token)) return token;
  }
  return std::nullopt;
}

const char* counted_name(int loss_on) {
  if (loss_on == v1::LOSS_ON_ALL) return "all";
  return loss_on == v1::LOSS_ON_LAST ? "last" : "assistant";
}

}  // namespace

ChatEncoder::ChatEncoder(const TokenizerFile* file, const ChatSetup* setup, Purpose purpose)
    : file_(file), setup_(setup), purpose_(purpose) {}

ChatEncoder::~ChatEncoder() = default;

void ChatEncoder::start() {
  if (file_ == nullptr || setup_ == nullptr) {
    throw InputError(
        "this is a chat, which needs a tokenizer with a chat template; use a model that has them, or set "
        "data.tokenizer and data.chat_template");
  }
  if (!setup_->problem.empty()) throw InputError("{}", setup_->problem);
  tokenizer_.emplace(*file_);
  const Json request = {{"name", setup_->name},
                        {"templates", setup_->templates},
                        {"special_tokens", setup_->special_tokens},
                        {"date", setup_->date},
                        {"counted", purpose_ == kToPrompt ? "prompt" : counted_name(setup_->loss_on)}};
  helper_ = std::make_unique<PythonHelper>("chats", request, "rendering chats");
  find_end_of_turn(Json::parse(helper_->next().value()));
}

// Some templates close a whole chat with EOS, as Phi-3's does. So look first at what follows every answer,
// and only then at what follows the last.
void ChatEncoder::find_end_of_turn(const Json& endings) {
  const Tokens last = tokens_of(endings["last"].get<std::string>());
  const Tokens earlier = tokens_of(endings["earlier"].get<std::string>());
  end_of_turn_ = choose_end_token(*file_, std::span(last).first(common_length(last, earlier)));
  if (!end_of_turn_) end_of_turn_ = choose_end_token(*file_, last);
  if (!end_of_turn_) {
    const std::string ending(trim(endings["last"].get<std::string>().substr(0, 100)));
    throw InputError(
        "{} ends an answer with {}, so the model could not learn to stop; set data.chat_template to a "
        "template "
        "that ends each answer with {{{{ eos_token }}}} or another special token",
        setup_->name,
        ending.empty() ? "no end-of-turn token"
                       : fmt::format("'{}', which is no special token of the tokenizer", one_line(ending)));
  }
  trailer_.assign(std::ranges::find(last, *end_of_turn_) + 1, last.end());
}

// The template writes BOS itself, so the tokenizer's leading tokens are not added.
ChatEncoder::Tokens ChatEncoder::tokens_of(std::string_view text) {
  Tokens tokens;
  tokenizer_->encode(text, tokens);
  return tokens;
}

void ChatEncoder::render(const JsonLine& row, const TurnHandler& on_turn) {
  try {
    if (row.json().size() > kMaxRowBytes) throw InputError("this chat is over 16 MiB long; split it");
    if (!helper_) start();
    helper_->send(row.json());
    for (std::string turn = helper_->next().value(); !turn.empty(); turn = helper_->next().value()) {
      uint32_t prompt_bytes = 0;
      turn.copy(reinterpret_cast<char*>(&prompt_bytes), sizeof prompt_bytes);
      const std::string_view texts = std::string_view(turn).substr(sizeof prompt_bytes);
      Tokens answered = tokens_of(texts.substr(prompt_bytes));
      on_turn(tokens_of(texts.substr(0, prompt_bytes)), answered);
    }
  } catch (const OutOfTimeError&) {
    row.refuse(
        fmt::format("{} takes too long over this chat; check its loops, or split the chat", setup_->name));
  } catch (const InputError& error) {
    row.refuse(error.what());
  }
}

// A turn with a tool call may end with a special token of its own, as Llama 3.1's <|eom_id|>.
void ChatEncoder::cut_after_turn(Tokens& answered, size_t begin) const {
  if (answered.size() > begin + trailer_.size() &&
      std::equal(trailer_.rbegin(), trailer_.rend(), answered.rbegin()))
    answered.resize(answered.size() - trailer_.size());
  while (answered.size() > begin && is_blank(*file_, answered.back())) answered.pop_back();
  if (answered.size() > begin &&
      (answered.back() == end_of_turn_ || is_special_token(*file_, answered.back())))
    return;
  throw InputError(
      "{} does not end one of this chat's answers with an end-of-turn token, so the model could not learn to "
      "stop; remove the chat, or set data.chat_template",
      setup_->name);
}

void ChatEncoder::encode(const JsonLine& row, Tokens& tokens, std::vector<CountedSpan>& spans) {
  size_t sequence = tokens.size();  // where the current one starts
  render(row, [&](const Tokens& prompt, Tokens& answered) {
    const size_t begin = common_length(prompt, answered);
    if (setup_->loss_on != v1::LOSS_ON_ALL) cut_after_turn(answered, begin);
    if (answered.size() < 2) throw InputError("this chat has no token to predict; remove it");

    const std::span<const int32_t> so_far = std::span(tokens).subspan(sequence);
    if (begin < so_far.size() || common_length(so_far, answered) < so_far.size()) sequence = tokens.size();
    tokens.insert(tokens.end(), answered.begin() + static_cast<int64_t>(tokens.size() - sequence),
                  answered.end());
    spans.push_back(
        {static_cast<int64_t>(sequence), static_cast<int64_t>(sequence + begin), std::ssize(tokens)});
    if (tokens.size() > kMaxTokens) {
      throw InputError("{} makes over 64 Mi tokens of 1 MiB of chats; check it, or split the longest chats",
                       setup_->name);
    }
  });
}

std::vector<int32_t> ChatEncoder::encode_prompt(const JsonLine& row) {
  Tokens tokens;
  render(row, [&](const Tokens& /*prompt*/, Tokens& rendered) { tokens.swap(rendered); });
  return tokens;
}

}  // namespace tlcoord
