#include <cmath>
#include <csignal>

#include "common/base/host.h"
#include "common/base/process.h"
#include "common/base/units.h"
#include "common/data/chat_setup.h"
#include "common/data/token_writer.h"
#include "common/model/model_config.h"
#include "common/spec/data_keys.h"
#include "common/spec/model_keys.h"
#include "common/spec/names.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/local_model.h"
#include "coordinator/cli/terminal.h"
#include "coordinator/cli/text_output.h"
#include "proto/job/data.proto.h"

namespace tlcoord {
namespace {

constexpr double kSecondsBetweenDraws = 0.1;

// On standard error, and only if that is a terminal.
class TokenisingBar {
 public:
  explicit TokenisingBar(int64_t total_bytes) : total_(std::max<int64_t>(total_bytes, 1)) {}
  TokenisingBar(const TokenisingBar&) = delete;
  TokenisingBar& operator=(const TokenisingBar&) = delete;
  ~TokenisingBar() {
    if (drawn_at_) std::fputs(kClearLine, stderr);
  }

  void update(int64_t bytes, int64_t tokens) {
    if (!is_terminal_ || (drawn_at_ && seconds_since(*drawn_at_) < kSecondsBetweenDraws)) return;
    drawn_at_ = Clock::now();
    std::string text =
        fmt::format("{} of {}  {} tokens", format_size(bytes), format_size(total_), format_count(tokens));
    if (const double share = std::min(static_cast<double>(bytes) / total_, 1.0); share > 0)
      text +=
          fmt::format("  {} left", format_duration(std::ceil(seconds_since(start_) * (1 - share) / share)));
    std::fputs((kClearLine + with_bar(stderr, text, bytes, total_)).c_str(), stderr);
  }

 private:
  int64_t total_;
  bool is_terminal_ = can_redraw(stderr);
  Time start_ = Clock::now();
  std::optional<Time> drawn_at_;
};

struct LoadedTokenizer {
  std::optional<TokenizerFile> file;  // none: `bytes`
  std::optional<ChatSetup> chat;
};

LoadedTokenizer load_tokenizer(const Arguments& arguments) {
  const fs::path given = arguments.tokenizer;
  if (given == "bytes") return {};
  const bool is_on_hub =
      !path_exists(given) && given.extension() != ".json" && given.has_parent_path() && is_hub_id(given);
  fs::path path = is_on_hub ? fetch_tokenizer(given) : given;
  if (fs::is_directory(path)) path /= "tokenizer.json";
  const fs::path folder = path.parent_path();
  const std::string config = path_exists(folder / "config.json") ? read_model_config(folder) : "{}";
  TokenizerTexts files = read_tokenizer_files(path);
  add_chat_templates(folder, files);
  if (!arguments.chat_template.empty()) replace_chat_template(arguments.chat_template, path, config, files);
  LoadedTokenizer loaded{parse_tokenizer(path, files, config)};
  loaded.file->required_end_token();

  v1::Data data;
  data.set_chat_template(arguments.chat_template);
  data.set_chat_date(arguments.chat_date);
  data.set_loss_on(*value_named<v1::LossOn>(arguments.loss_on));
  check_chat_date("--chat-date", data.chat_date());
  loaded.chat.emplace(files, *loaded.file, data);
  return loaded;
}

std::vector<DataFile> find_texts(const Arguments& arguments) {
  const auto stated = *value_named<v1::DataFormat>(arguments.format);
  std::vector<DataFile> texts;
  for (const fs::path& path : expand_data_paths("tokenize", arguments.texts, "check the path")) {
    const DataFile& file = texts.emplace_back(DataFile{path, detect_format(path, stated, 0)});
    if (!file.is_text())
      throw InputError("{} holds tokens already; give it to the job as it is", path.string());
  }
  return texts;
}

void require_replaceable(const fs::path& output) {
  if (!path_exists(output)) return;
  if (!fs::is_regular_file(output) ||
      !(fs::is_empty(output) ||
        has_prepared_header(File::open_to_read(output).read_at(0, sizeof(PreparedHeader))))) {
    throw InputError("{} exists, and is not an earlier result of 'tlcoord tokenize'; choose another --output",
                     output.string());
  }
}

}  // namespace

ExitStatus tokenize_command(const Arguments& arguments) {
  Tokenising work{.texts = find_texts(arguments), .threads = arguments.threads.value_or(usable_cores())};
  const LoadedTokenizer tokenizer = load_tokenizer(arguments);
  if (tokenizer.file) work.tokenizer = &*tokenizer.file;
  if (tokenizer.chat) work.chat = &*tokenizer.chat;
  const fs::path output = arguments.output;
  require_replaceable(output);
  make_folders(fs::absolute(output).parent_path());

  int64_t total_bytes = 0;
  for (const DataFile& text : work.texts) total_bytes += File::open_to_read(text.path).size();
  SignalQueue signals({SIGINT, SIGTERM, SIGHUP});  // so that the draft is removed
  PreparedHeader header;
  replace_file(output, [&](File& draft) {
    TokenisingBar bar(total_bytes);
    int signal = 0;
    work.on_progress = [&](int64_t bytes, const PreparedHeader& so_far) {
      if (signal == 0) signal = signals.next();
      if (signal != 0) throw Error("stopped by {}; {} was not written", signal_name(signal), output.string());
      bar.update(bytes, so_far.tokens);
    };
    header = write_prepared(work, draft);
    const bool sets_chat_flags =
        arguments.loss_on != "assistant" || !arguments.chat_template.empty() || !arguments.chat_date.empty();
    if (sets_chat_flags && header.version != kVersionWithChats)
      throw InputError(
          "--loss-on, --chat-template and --chat-date are for chats, and these files have none; remove them");
  });
  show(stdout,
       fmt::format("wrote {} tokens{} to {}\n", format_count(header.tokens),
                   header.examples > 0 ? fmt::format(" in {} examples", format_count(header.examples)) : "",
                   output.string()));
  return kExitOk;
}

}  // namespace tlcoord
