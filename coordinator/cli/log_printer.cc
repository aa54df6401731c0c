#include "coordinator/cli/log_printer.h"

#include "common/base/error.h"
#include "common/base/log_file.h"
#include "common/base/text.h"
#include "coordinator/cli/text_output.h"

namespace tlcoord {
namespace {

constexpr size_t kLongestLineBytes = 1 << 20;
constexpr double kSecondsBetweenDrawings = 2;

void write(std::FILE* stream, std::string_view bytes) {
  if (std::fwrite(bytes.data(), 1, bytes.size(), stream) != bytes.size() || std::fflush(stream) != 0)
    throw Error("cannot write the job's output: {}", errno_text());
}

std::string as_line(const std::string& prefix, std::string_view line) {
  return prefix + plain_line(line) + "\n";
}

}  // namespace

LogPrinter::Route LogPrinter::by_rank(const v1::LogChunk& chunk) {
  const int attempt = chunk.attempt().number();
  return {stdout, attempt == 0 ? fmt::format("[rank {}] ", chunk.rank())
                               : fmt::format("[rank {}, attempt {}] ", chunk.rank(), attempt)};
}

void LogPrinter::print(const v1::LogChunk& chunk, bool after_gap) {
  const auto [entry, is_new] =
      sources_.try_emplace({chunk.attempt().number(), chunk.rank(), chunk.is_stderr()});
  Source& source = entry->second;
  if (is_new) source.route = route_(chunk);
  if (source.route.stream == nullptr) return;
  if (shows_times_)
    source.route.prefix = fmt::format("{:19} {}", time_text(chunk.time_ms()), route_(chunk).prefix);
  if (after_gap) {
    flush(source);
    write(source.route.stream, source.route.prefix + kGapLine);
  }
  source.unfinished += chunk.data();
  if (source.route.prefix.empty()) {
    pass_through(source);
  } else {
    print_lines(source);
  }
  if (source.unfinished.size() >= kLongestLineBytes) flush(source);
}

void LogPrinter::print_lines(Source& source) {
  std::vector<std::string> lines = split(source.unfinished, '\n');
  source.unfinished = std::move(lines.back());
  lines.pop_back();
  std::string text;
  for (const std::string& line : lines) text += as_line(source.route.prefix, line);
  // A progress bar redraws itself with \r and never prints a newline, so print its latest state periodically.
  if (const size_t redrawn = source.unfinished.rfind('\r');
      redrawn != std::string::npos && redrawn + 1 < source.unfinished.size()) {
    if (redrawn > 0 && seconds_since(source.drawn_at) >= kSecondsBetweenDrawings) {
      text += as_line(source.route.prefix, std::string_view(source.unfinished).substr(0, redrawn));
      source.drawn_at = Clock::now();
    }
    source.unfinished.erase(0, redrawn);
  }
  write(source.route.stream, text);
}

void LogPrinter::pass_through(Source& source) {
  // A debugger's prompt has no newline, so print it without waiting for one.
  if (source.unfinished.ends_with("(Pdb) ") || source.unfinished.ends_with("pdb> ")) return flush(source);
  const size_t whole = source.unfinished.find_last_of("\r\n") + 1;
  write(source.route.stream, std::string_view(source.unfinished).substr(0, whole));
  source.unfinished.erase(0, whole);
}

void LogPrinter::flush(Source& source) {
  const std::string rest = std::exchange(source.unfinished, {});
  if (!rest.empty())
    write(source.route.stream, source.route.prefix.empty() ? rest : as_line(source.route.prefix, rest));
}

void LogPrinter::finish() {
  for (auto& [key, source] : sources_) flush(source);
}

}  // namespace tlcoord
