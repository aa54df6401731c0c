#include "coordinator/cli/text_output.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "common/plan/mesh.h"
#include "coordinator/cli/plan_text.h"
#include "coordinator/core/job_status.h"
#include "coordinator/core/stack_groups.h"

namespace tlcoord {
namespace {

using std::to_string;

constexpr int kMostGroupsShown = 8;

std::string step_text(const v1::JobStatus& status, const char* of) {
  if (status.steps() > 0) return fmt::format("{}{}{}", status.progress().step(), of, status.steps());
  return status.progress().step() > 0 ? to_string(status.progress().step()) : "-";
}

std::string loss_text(const v1::Progress& progress) {
  return progress.has_loss() ? fmt::format("{:.4f}", progress.loss()) : "-";
}

std::string gpus_text(const v1::NodeStatus& node) {
  if (node.info().gpus().empty()) return "-";
  std::map<std::string, int> counts;
  for (const v1::Gpu& gpu : node.info().gpus()) ++counts[gpu.name()];
  std::vector<std::string> kinds;
  for (const auto& [name, count] : counts) kinds.push_back(fmt::format("{} × {}", count, name));
  return fmt::format("{} ({} free)", join(kinds, ", "), node.free_gpu_ids_size());
}

std::string rank_table(const v1::JobStatus& status) {
  Rows rows = {{"RANK", "NODE", "PID", "DP", "TP", "PP", "DEVICE", "THREADS", "STATE"}};
  constexpr int kCpColumn = 6;
  const bool has_cp = status.plan().cp() > 1;
  if (has_cp) rows[0].insert(rows[0].begin() + kCpColumn, "CP");
  for (const v1::RankStatus& rank : status.ranks()) {
    const Coordinate at = Mesh::of(status.plan()).coordinate_of(rank.rank());
    rows.push_back({to_string(rank.rank()), rank.node(), rank.pid() != 0 ? to_string(rank.pid()) : "-",
                    to_string(at[Axis::kDp]), to_string(at[Axis::kTp]), to_string(at[Axis::kPp]),
                    device_of(rank), to_string(rank.threads()), name_of(rank.state())});
    if (has_cp) rows.back().insert(rows.back().begin() + kCpColumn, to_string(at[Axis::kCp]));
  }
  return table(rows);
}

// Empty for a job that has no spares.
std::string spares_text(const v1::JobStatus& status) {
  int ready = 0;
  int64_t bytes = 0;
  for (const v1::RankStatus& rank : status.ranks()) {
    ready += rank.spare().is_ready() ? 1 : 0;
    bytes += rank.spare().resident_bytes();
  }
  if (bytes == 0) return "";
  return fmt::format("ready for {} of {}, in {}", ready, count_of(status.ranks_size(), "rank"),
                     format_size(bytes));
}

}  // namespace

std::string to_text(const v1::Stall& stall) {
  return fmt::format("no step for {}: {}", format_duration(std::floor(stall.seconds())), stall.detail());
}

std::string to_text(const v1::StackReport& report) {
  v1::StackReport shown = report;
  limit_groups(shown, kMostGroupsShown);
  std::string text = fmt::format("{}, attempt {}{}; most recent call first\n", report.job(), report.attempt(),
                                 report.is_stored() ? ", as last seen before its ranks ended" : "");
  if (report.has_stall()) text += to_text(report.stall()) + "\n";
  return text + "\n" + groups_to_text(shown);
}

std::string to_text(const v1::JobStatus& status) {
  const v1::Progress& progress = status.progress();
  const v1::Counters& counters = progress.counters();
  Rows rows = {{"job", fmt::format("{} ({})", status.id(), status.name())},
               {"state", name_of(status.state()) + (status.reason().empty() ? "" : ": " + status.reason())},
               {"attempt", fmt::format("{} ({})", status.attempt(), count_of(status.restarts(), "restart"))}};
  if (status.has_stall()) rows.push_back({"stalled", to_text(status.stall())});
  if (!status.owner().empty()) rows.push_back({"owner", status.owner()});
  if (status.steps() > 0 || progress.step() > 0) rows.push_back({"step", step_text(status, " of ")});
  if (progress.has_loss()) {
    rows.push_back(
        {"loss", loss_text(progress) + (progress.has_validation_loss()
                                            ? fmt::format(" (validation {:.4f})", progress.validation_loss())
                                            : "")});
    if (progress.has_epoch()) rows.push_back({"epoch", fmt::format("{:.2f}", progress.epoch())});
    if (progress.has_lr())
      rows.push_back(
          {"update", fmt::format("lr {:.2e}, grad norm {:.3f}", progress.lr(), progress.gradient_norm())});
    if (progress.tokens_per_second() > 0)
      rows.push_back(
          {"speed", format_count(static_cast<int64_t>(progress.tokens_per_second())) + " tokens/s"});
  }
  if (status.has_plan()) rows.push_back({"layout", layout_text(status.plan(), status.task())});
  if (counters.communications() > 0) {
    rows.push_back(
        {"traffic",
         fmt::format("{} in {} operations ({} gradient syncs); load imbalance {:.0f}%",
                     format_size(counters.bytes_communicated()), format_count(counters.communications()),
                     format_count(counters.gradient_syncs()), 100 * status.load_imbalance())});
  }
  for (const v1::Straggler& straggler : status.stragglers()) {
    rows.push_back(
        {"straggler",
         fmt::format("rank {} on {} computes for {} a step, where the others suggest {}", straggler.rank(),
                     straggler.node(), format_duration(straggler.compute_seconds()),
                     format_duration(straggler.expected_seconds()))});
  }
  if (progress.snapshot_step() > 0 && status.state() == v1::JOB_STATE_RUNNING)
    rows.push_back({"snapshot", fmt::format("step {}", progress.snapshot_step())});
  if (const std::string spares = spares_text(status); !spares.empty())
    rows.push_back({"warm restart", spares});
  rows.push_back({"output", status.output()});
  for (const std::string& notice : status.notices()) rows.push_back({"notice", notice});

  std::string text = table(rows);
  if (!status.ranks().empty()) text += "\n" + rank_table(status);
  if (!progress.summary().empty()) text += "\n" + progress.summary();
  for (const v1::Failure& failure : status.failures()) text += "\n" + to_text(failure);
  return text;
}

std::string to_text(const v1::Failure& failure) {
  const std::string who =
      failure.node().empty() ? "" : fmt::format("rank {} on {}: ", failure.rank(), failure.node());
  const std::string detail = fmt::format("{}\n{}", trim(failure.detail()), failure.stacks());
  return fmt::format("attempt {} failed ({}): {}{}\n", failure.attempt(), name_of(failure.cause()), who,
                     join(split(trim(detail), '\n'), "\n    "));
}

std::string to_text(const std::vector<v1::JobStatus>& jobs) {
  Rows rows = {{"JOB", "NAME", "OWNER", "STATE", "RANKS", "STEP", "LOSS", "RESTARTS"}};
  for (const v1::JobStatus& job : jobs) {
    rows.push_back({job.id(), job.name(), job.owner().empty() ? "-" : job.owner(), name_of(job.state()),
                    to_string(job.world_size()), step_text(job, "/"), loss_text(job.progress()),
                    to_string(job.restarts())});
  }
  return table(rows);
}

std::string to_text(const v1::NodeList& nodes) {
  Rows rows = {{"NODE", "STATE", "ADDRESS", "CPU SLOTS", "FREE", "MEMORY", "GPUS"}};
  std::string reasons;
  for (const v1::NodeStatus& node : nodes.nodes()) {
    const v1::NodeInfo& info = node.info();
    rows.push_back({info.name(), name_of(node.state()), info.address(), to_string(info.cpu_slots()),
                    to_string(node.free_cpu_slots()), format_size(info.memory_bytes()), gpus_text(node)});
    if (!node.reason().empty()) reasons += fmt::format("\n{}: {}", info.name(), node.reason());
  }
  return table(rows) + (reasons.empty() ? "" : reasons + "\n");
}

void show(std::FILE* stream, std::string_view text) {
  std::fputs(printable(text).c_str(), stream);
  std::fflush(stream);
}

void show_result(std::string_view text) {
  show(stdout, text);
  if (std::ferror(stdout) != 0) throw Error("cannot write to standard output: {}", errno_text());
}

void show_notice(std::string_view notice) {
  show(stderr, fmt::format("{}{}\n", notice.starts_with("warning: ") ? "" : "notice: ", one_line(notice)));
}

}  // namespace tlcoord
