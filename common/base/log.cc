#include "common/base/log.h"

#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include "common/base/text.h"

namespace tlcoord::log {
namespace {

spdlog::level::level_enum to_spdlog(Level level) {
  if (level == Level::kInfo) return spdlog::level::info;
  return level == Level::kWarning ? spdlog::level::warn : spdlog::level::err;
}

}  // namespace

void start(const std::string& program, Level least) {
  spdlog::set_default_logger(spdlog::stderr_color_mt(program));
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e %^%l%$ %v");
  spdlog::set_level(to_spdlog(least));
}

void write(Level level, std::string_view message) { spdlog::log(to_spdlog(level), "{}", printable(message)); }

}  // namespace tlcoord::log
