#include "coordinator/cli/launch/console.h"

#include <absl/strings/str_replace.h>

#include "common/base/hash.h"
#include "common/base/host.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "coordinator/cli/text_output.h"

namespace tlcoord {

Console::Streams::Streams(const LaunchFlags& flags, const std::string& name) {
  for (const std::string& entry : split(flags.get(name, "0"), ',')) {
    const std::vector<std::string> parts = split(entry, ':');
    const int64_t streams = parse_integer(parts.back()).value_or(-1);
    const std::optional<int64_t> rank = parse_integer(parts.front());
    if (parts.size() > 2 || !rank || streams < 0 || streams > 3)
      throw InputError("--{} is '{}'; give 0 to 3, or that for each local rank, as in 0:1,1:3", name,
                       flags.get(name));
    (parts.size() == 1 ? for_all_ : by_rank_[*rank]) = streams;
  }
}

bool Console::Streams::has(int local_rank, bool is_stderr) const {
  return ((by_rank_.contains(local_rank) ? by_rank_.at(local_rank) : for_all_) & (is_stderr ? 2 : 1)) != 0;
}

Console::Console(const LaunchFlags& flags, int ranks_per_node)
    : flags_(flags), ranks_per_node_(ranks_per_node), tee_(flags, "tee"), redirects_(flags, "redirects") {
  if (flags.has("log-dir")) make_folders(flags.get("log-dir"));
  if (flags.get("local-ranks-filter").empty()) return;
  for (const std::string& entry : split(flags.get("local-ranks-filter"), ',')) {
    const std::optional<int64_t> rank = parse_integer(trim(entry));
    if (!rank)
      throw InputError("--local-ranks-filter is '{}'; give numbers, as in 0,1",
                       flags.get("local-ranks-filter"));
    shown_ranks_.insert(*rank);
  }
}

void Console::print(const v1::LogChunk& chunk, bool after_gap) {
  const int local_rank = chunk.rank() % ranks_per_node_;
  if (flags_.has("log-dir") || tee_.has(local_rank, chunk.is_stderr()) ||
      redirects_.has(local_rank, chunk.is_stderr()))
    keep(chunk, after_gap);
  printer_.print(chunk, after_gap);
}

void Console::keep(const v1::LogChunk& chunk, bool after_gap) {
  if (folder_.empty()) {
    folder_ = fs::path(flags_.has("log-dir") ? fs::path(flags_.get("log-dir")) : temporary_files_folder()) /
              fmt::format("{}_{}", chunk.attempt().job(), random_hex(1));
    show_notice("the ranks' output is kept in " + folder_.string());
  }
  const fs::path folder = folder_ / fmt::format("attempt_{}/{}", chunk.attempt().number(), chunk.rank());
  make_folders(folder);
  File(folder / (chunk.is_stderr() ? "stderr.log" : "stdout.log"), O_WRONLY | O_CREAT | O_APPEND)
      .write((after_gap ? "\n" + kGapLine : "") + chunk.data());
  if (after_gap && !std::exchange(has_told_of_gap_, true))
    show_notice("a rank writes faster than its output can be kept; the files mark each gap");
}

LogPrinter::Route Console::route(const v1::LogChunk& chunk) const {
  const int local_rank = chunk.rank() % ranks_per_node_;
  if (!shown_ranks_.empty() && !shown_ranks_.contains(local_rank)) return {};
  std::FILE* stream = chunk.is_stderr() ? stderr : stdout;
  if (!tee_.has(local_rank, chunk.is_stderr()))
    return {redirects_.has(local_rank, chunk.is_stderr()) ? nullptr : stream};
  std::string prefix = flags_.get("log-line-prefix-template", "[${role_name}${rank}]:");
  std::string host;
  if (prefix.find("${hostname}") != std::string::npos) host = host_of_ ? host_of_(chunk.rank()) : host_name();
  absl::StrReplaceAll({{"${role_name}", flags_.get("role", "default")},
                       {"${local_rank}", std::to_string(local_rank)},
                       {"${rank}", std::to_string(chunk.rank())},
                       {"${hostname}", host}},
                      &prefix);
  return {stream, prefix};
}

}  // namespace tlcoord
