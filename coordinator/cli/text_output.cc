#include "coordinator/cli/text_output.h"

#include <algorithm>
#include <cmath>
#include <map>

#include <absl/strings/ascii.h>
#include <fmt/chrono.h>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "common/base/units.h"
#include "common/plan/mesh.h"
#include "common/plan/settings.h"
#include "common/spec/task.h"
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
  const Mesh mesh = Mesh::of(status.plan());
  std::vector<Axis> axes = {Axis::kDp, Axis::kTp, Axis::kPp};
  if (status.plan().cp() > 1) axes.push_back(Axis::kCp);
  if (task_of(status.task()).runs_user_program) axes.clear();
  Rows rows = {{"RANK", "NODE", "PID"}};
  for (const Axis axis : axes) rows[0].push_back(absl::AsciiStrToUpper(name_of(axis)));
  rows[0].insert(rows[0].end(), {"DEVICE", "THREADS", "STATE"});
  for (const v1::RankStatus& rank : status.ranks()) {
    rows.push_back({to_string(rank.rank()), rank.node(), rank.pid() != 0 ? to_string(rank.pid()) : "-"});
    for (const Axis axis : axes) rows.back().push_back(to_string(mesh.coordinate_of(rank.rank())[axis]));
    rows.back().insert(rows.back().end(),
                       {device_of(rank), to_string(rank.threads()), name_of(rank.state())});
  }
  return table(rows);
}

// From its first start to its end, or until now.
std::string run_time_text(const v1::JobStatus& status) {
  if (status.started_ms() == 0) return "-";
  const int64_t end_ms = status.ended_ms() != 0 ? status.ended_ms() : unix_ms_now();
  const int64_t seconds = std::max<int64_t>(0, end_ms - status.started_ms()) / 1000;
  return fmt::format("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
}

void add_queue_rows(const v1::JobStatus& status, Rows& rows) {
  if (status.queue_position() > 0)
    rows.push_back(
        {"in queue", fmt::format("place {}, at priority {}", status.queue_position(), status.priority())});
  std::vector<std::string> holders;
  for (const v1::Holder& holder : status.holders()) {
    holders.push_back(fmt::format("{} has {} ({})", holder.owner(),
                                  count_of(holder.devices(), is_on_gpus(status.plan()) ? "GPU" : "slot"),
                                  join({holder.jobs().begin(), holder.jobs().end()}, ", ")));
  }
  if (!holders.empty()) rows.push_back({"held by", join(holders, "; ")});
  if (!status.after().empty())
    rows.push_back({"after", join({status.after().begin(), status.after().end()}, ", ")});
}

void add_time_rows(const v1::JobStatus& status, Rows& rows) {
  if (status.submitted_ms() != 0) rows.push_back({"submitted", time_text(status.submitted_ms())});
  if (status.started_ms() != 0)
    rows.push_back(
        {"started", fmt::format("{} (run time {})", time_text(status.started_ms()), run_time_text(status))});
  if (status.ended_ms() != 0) rows.push_back({"ended", time_text(status.ended_ms())});
  if (!status.cancelled_by().empty()) rows.push_back({"cancelled by", status.cancelled_by()});
}

void add_program_rows(const v1::JobStatus& status, Rows& rows) {
  constexpr size_t kHashDigits = 12;
  std::vector<std::string> words;
  for (const std::string& word : status.command()) words.push_back(shell_word(word));
  if (!words.empty()) rows.push_back({"command", join(words, " ")});
  const std::string upload =
      status.upload().empty() ? "" : fmt::format(" (uploaded as {})", status.upload().substr(0, kHashDigits));
  rows.push_back({"workdir", status.workdir() + upload});
  if (const v1::CodeVersion& code = status.code(); !code.commit().empty()) {
    rows.push_back(
        {"commit", fmt::format("{}{}{}", code.commit().substr(0, kHashDigits),
                               code.has_local_changes() ? ", with local changes" : "",
                               status.has_code_changed() ? "; the code has changed between attempts" : "")});
  }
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
               {"attempt", fmt::format("{} ({})", status.attempt(),
                                       count_of(status.restarts(), "restart") +
                                           (status.preemptions() > 0
                                                ? ", " + count_of(status.preemptions(), "preemption")
                                                : ""))}};
  if (status.has_stall()) rows.push_back({"stalled", to_text(status.stall())});
  add_queue_rows(status, rows);
  if (!status.owner().empty())
    rows.push_back(
        {"owner", status.owner() + (status.unix_user().empty() ? "" : ", running as " + status.unix_user())});
  add_time_rows(status, rows);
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
    if (const v1::RoutingStats& routing = progress.routing(); progress.has_routing())
      rows.push_back(
          {"routing", fmt::format("aux loss {:.3f}; experts got {:.2f} to {:.2f} times an even share",
                                  routing.aux_loss(), routing.min_expert_load(), routing.max_expert_load())});
    if (progress.tokens_per_second() > 0)
      rows.push_back(
          {"speed", format_count(static_cast<int64_t>(progress.tokens_per_second())) + " tokens/s"});
  }
  if (task_of(status.task()).runs_user_program) {
    add_program_rows(status, rows);
  } else if (status.has_plan()) {
    rows.push_back({"layout", layout_text(status.plan(), status.task())});
  }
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
  Rows rows = {
      {"JOB", "NAME", "OWNER", "STATE", "RANKS", "STEP", "LOSS", "RESTARTS", "SUBMITTED", "RUN TIME"}};
  for (const v1::JobStatus& job : jobs) {
    const std::string place = job.queue_position() > 0 ? fmt::format(" (#{})", job.queue_position()) : "";
    rows.push_back({job.id(), job.name(), job.owner().empty() ? "-" : job.owner(),
                    name_of(job.state()) + place, to_string(job.world_size()), step_text(job, "/"),
                    loss_text(job.progress()), to_string(job.restarts()),
                    time_text(job.submitted_ms()).substr(0, std::size("2026-03-01 14:05") - 1),
                    run_time_text(job)});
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
    if (node.is_being_checked()) reasons += fmt::format("\n{}: its health is being checked", info.name());
    if (!node.reason().empty()) reasons += fmt::format("\n{}: {}", info.name(), node.reason());
  }
  return table(rows) + (reasons.empty() ? "" : reasons + "\n");
}

std::string time_text(int64_t unix_ms) {
  return unix_ms != 0 ? fmt::format("{:%F %T}", fmt::localtime(unix_ms / 1000)) : "-";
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
