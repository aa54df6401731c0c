#include "coordinator/cli/terminal.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "common/base/text.h"

namespace tlcoord {
namespace {

constexpr int kWidestBar = 30;

int columns_of(std::FILE* stream) {
  winsize size{};
  return ioctl(fileno(stream), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

bool can_redraw(std::FILE* stream) {
  const char* terminal = std::getenv("TERM");
  return isatty(fileno(stream)) != 0 && (terminal == nullptr || std::strcmp(terminal, "dumb") != 0);
}

std::string with_bar(std::FILE* stream, const std::string& text, int64_t done, int64_t total) {
  const int columns = columns_of(stream) - 1;
  const std::string line = printable(split(text, '\n')[0].substr(0, columns));
  const int width = total > 0 ? std::min(kWidestBar, columns - static_cast<int>(line.size()) - 2) : 0;
  std::string bar;
  for (int64_t cell = 0; cell < width; ++cell) bar += (cell + 1) * total <= done * width ? "█" : "░";
  return bar.empty() ? line : bar + "  " + line;
}

void ActivityLine::show(const std::string& activity) {
  constexpr double kSecondsBetweenDraws = 0.2;
  if (!is_terminal_ || seconds_since(drawn_at_.value_or(start_)) < kSecondsBetweenDraws) return;
  drawn_at_ = Clock::now();
  const std::string text = fmt::format("{:.0f} s  {}", seconds_since(start_), activity);
  std::fputs((kClearLine + with_bar(stderr, text, 0, 0)).c_str(), stderr);
}

void ActivityLine::clear() {
  if (drawn_at_) std::fputs(kClearLine, stderr);
  drawn_at_.reset();
}

}  // namespace tlcoord
