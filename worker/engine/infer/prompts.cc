#include "worker/engine/infer/prompts.h"

#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/data/chunk_encoder.h"
#include "common/data/model_tokenizer.h"
#include "common/data/rows.h"
#include "common/tokenizer/decode.h"
#include "proto/job.proto.h"
#include "proto/job/data.proto.h"
#include "proto/job/generate.proto.h"
#include "proto/job/model.proto.h"
#include "proto/model.proto.h"

namespace tlcoord {
namespace {

constexpr int64_t kMostPadding = 1024;

// Models round their vocabularies up, for the sake of their kernels.
bool covers(const TokenizerFile& tokenizer, int vocabulary) {
  return vocabulary - std::ssize(tokenizer.spellings) <= std::min<int64_t>(kMostPadding, vocabulary / 8);
}

}  // namespace

struct Prompts::State {
  void load_tokenizer(const v1::Job& job);
  std::vector<int32_t> tokens_of(const JsonLine& line);
  void settle_decoding(const v1::Job& job, const Notify& notify);
  void advance();

  fs::path path;
  int vocabulary = 0;
  int sequence_length = 0;

  std::optional<TokenizerFile> tokenizer;
  std::string tokenizer_problem;  // it matters only once a line has text
  std::optional<TextEncoder> encoder;
  bool can_decode = false;

  int64_t count = 0;
  std::vector<uint64_t> fingerprints = {0};  // of the prompts before each, and of all
  int64_t taken = 0;
  std::optional<RowReader> lines;
};

void Prompts::State::load_tokenizer(const v1::Job& job) {
  if (const std::optional<fs::path> file = find_tokenizer(job)) {
    try {
      tokenizer = parse_tokenizer(*file, read_tokenizer_files(*file), job.model().config_json());
    } catch (const FileError&) {
      throw;
    } catch (const InputError& error) {
      if (*file == job.data().tokenizer()) throw;  // the user asked for this one
      tokenizer_problem = error.what();
    }
  }
  encoder.emplace(tokenizer ? &*tokenizer : nullptr);
}

std::vector<int32_t> Prompts::State::tokens_of(const JsonLine& line) {
  if (!line.has("prompt") && !line.has("tokens")) line.refuse_for_lack_of("'prompt', 'messages' or 'tokens'");
  if (line.has("prompt") && line.has("tokens")) line.refuse("it has both 'prompt' and 'tokens'; remove one");
  std::vector<int32_t> tokens;
  if (line.has("prompt")) {
    if (!tokenizer_problem.empty()) line.refuse("give 'tokens' here, because of " + tokenizer_problem);
    encoder->begin(line.text("prompt"), tokens);
  } else {
    if (!line["tokens"].is_array()) line.refuse("'tokens' must be a list of token ids, as in [464, 2068]");
    for (const Json& id : line["tokens"]) {
      if (!id.is_number_unsigned() || id.get<uint64_t>() > INT32_MAX)
        line.refuse(fmt::format("{} in 'tokens' is not a token id", printable(excerpt(id))));
      tokens.push_back(id);
    }
  }
  if (tokens.empty()) line.refuse("this prompt has no tokens, and a model needs one to start from");
  if (std::ssize(tokens) >= sequence_length) {
    line.refuse(
        fmt::format("this prompt has {}, which leaves no room in a sequence of {}; shorten it, or raise "
                    "data.sequence_length",
                    count_of(std::ssize(tokens), "token"), sequence_length));
  }
  if (const int32_t largest = *std::max_element(tokens.begin(), tokens.end()); largest >= vocabulary) {
    line.refuse(fmt::format(
        "a token has id {}, but the model's vocabulary has {}; check data.tokenizer and vocab_size", largest,
        vocabulary));
  }
  return tokens;
}

void Prompts::State::settle_decoding(const v1::Job& job, const Notify& notify) {
  std::string problem = tokenizer_problem;
  if (tokenizer && tokenizer->decoding == Decoding::kUnsupported) {
    problem = fmt::format("{}: its decoder is not supported", tokenizer->path.string());
  } else if (tokenizer && !covers(*tokenizer, vocabulary)) {
    problem = fmt::format("{} has {} tokens, and the model's vocabulary {}", tokenizer->path.string(),
                          tokenizer->spellings.size(), vocabulary);
  } else if (!tokenizer && problem.empty() && has_unreadable_tokenizer(job)) {
    problem = fmt::format("{} has a tokenizer, but no tokenizer.json", job.model().path());
  }
  if (!problem.empty()) notify("completions will have tokens but no text: " + problem);
  can_decode = problem.empty() && (tokenizer || vocabulary <= 256);
}

void Prompts::State::advance() {
  ++taken;
  if (!lines->advance())
    throw InputError("{} has lost lines since the job started; put them back", path.string());
}

Prompts::Prompts(const v1::Job& job, const PromptsFile& file, const v1::Plan& plan, const Notify& notify)
    : state_(std::make_unique<State>()) {
  State& state = *state_;
  state.path = job.generate().prompts();
  state.vocabulary = plan.architecture().vocab_size();
  state.sequence_length = plan.sequence_length();
  state.load_tokenizer(job);

  bool has_text = false;
  for (RowReader lines(file.read, file.stated); lines.advance(); ++state.count) {
    const JsonLine line = lines.parse();
    if (line.has("prompt") && !std::exchange(has_text, true) && !find_tokenizer(job))
      accept_bytes(job, state.vocabulary, notify);
    const std::vector<int32_t> tokens = state.tokens_of(line);
    state.fingerprints.push_back(checksum(bytes_of(tokens.data(), tokens.size()), state.fingerprints.back()));
  }
  if (state.count == 0)
    throw InputError(R"({} has no prompts; give one a line, as in {{"prompt": "Once"}})",
                     state.path.string());
  state.settle_decoding(job, notify);
  state.lines.emplace(file.read, file.stated);
}

Prompts::~Prompts() = default;

int64_t Prompts::count() const { return state_->count; }

uint64_t Prompts::fingerprint() const { return state_->fingerprints.back(); }

std::vector<int32_t> Prompts::next() {
  state_->advance();
  const JsonLine line = state_->lines->parse();
  std::vector<int32_t> tokens = state_->tokens_of(line);
  const std::vector<uint64_t>& sums = state_->fingerprints;
  if (checksum(bytes_of(tokens.data(), tokens.size()), sums[state_->taken - 1]) != sums[state_->taken])
    line.refuse("this prompt has changed since the job started; put it back");
  return tokens;
}

void Prompts::skip(int64_t prompts) {
  for (int64_t i = 0; i < prompts; ++i) state_->advance();
}

std::optional<int32_t> Prompts::end_token() const {
  return state_->tokenizer ? state_->tokenizer->end_token : std::nullopt;
}

std::optional<std::string> Prompts::text_of(std::span<const int32_t> tokens) const {
  if (!state_->can_decode) return std::nullopt;
  if (state_->tokenizer) return decode_continuation(*state_->tokenizer, tokens);
  return repair_utf8(std::string(tokens.begin(), tokens.end()));
}

}  // namespace tlcoord
