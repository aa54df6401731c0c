#include "coordinator/cli/progress_display.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "common/base/text.h"
#include "common/base/units.h"
#include "coordinator/cli/terminal.h"
#include "coordinator/cli/text_output.h"
#include "coordinator/core/job.h"
#include "coordinator/core/job_status.h"
#include "proto/attempt.proto.h"

namespace tlcoord {
namespace {

constexpr double kSecondsBetweenLines = 2;

bool is_stepping(const v1::JobStatus& status) {
  const v1::Progress& progress = status.progress();
  // A task without a loss is under way once it knows how much there is to do.
  const bool knows_total = !task_of(status.task()).reports_loss && progress.steps() > 0;
  return status.reason().empty() && (progress.has_loss() || knows_total || progress.is_inferred());
}

// What a training job is doing now, or else the time that it has left.
std::string training_outlook(const v1::JobStatus& status) {
  const v1::Progress& progress = status.progress();
  if (!is_final(status.state()) && progress.phase() == v1::PHASE_VALIDATION) return "validating";
  if (!is_final(status.state()) && progress.phase() == v1::PHASE_SAVE) return "saving";
  const v1::Counters& all = progress.counters();
  const double step_seconds = (all.compute_seconds() + all.exposed_seconds() + all.bubble_seconds()) /
                              std::max<int64_t>(1, all.steps());
  return format_duration(std::ceil((status.steps() - progress.step()) * step_seconds)) + " left";
}

// The share in a reason such as "downloading a/b: 1 GiB of 4 GiB (25%)".
std::optional<int64_t> percent_in(std::string_view reason) {
  if (!reason.ends_with("%)")) return std::nullopt;
  reason.remove_suffix(2);
  return parse_integer(reason.substr(reason.rfind('(') + 1));
}

std::string joined(std::vector<std::string> parts) {
  std::erase(parts, "");
  return join(parts, "  ");
}

// The parts of a line about a job that is stepping. Those that the job does not report are empty.
struct Figures {
  explicit Figures(const v1::JobStatus& status) {
    const v1::Progress& progress = status.progress();
    const Task& task = task_of(status.task());
    step = fmt::format("{} {}", task.progress_unit, progress.step());
    if (progress.has_loss()) loss = fmt::format("loss {:.4f}", progress.loss());
    if (task.runs_user_program) return;
    step += fmt::format("/{}", status.steps());
    speed = format_count(static_cast<int64_t>(progress.tokens_per_second())) + " tokens/s";
    if (progress.has_epoch()) epoch = fmt::format("epoch {:.2f}", progress.epoch());
    if (progress.has_lr())
      update = fmt::format("lr {:.2e}  grad norm {:.3f}", progress.lr(), progress.gradient_norm());
    if (const v1::RoutingStats& routing = progress.routing(); progress.has_routing())
      update +=
          fmt::format("  expert load {:.2f} to {:.2f}", routing.min_expert_load(), routing.max_expert_load());
    if (task.trains) outlook = training_outlook(status);
  }

  std::string step;
  std::string loss;
  std::string epoch;
  std::string update;
  std::string speed;
  std::string outlook;
};

std::string describe(const v1::JobStatus& status) {
  if (!is_stepping(status))
    return name_of(status.state()) + (status.reason().empty() ? "" : ": " + one_line(status.reason()));
  const Figures all(status);
  return joined({all.step, all.loss, all.epoch, all.update, all.speed, all.outlook});
}

// A training job and a download take two lines, so that they fit in 80 columns.
std::vector<std::string> bar_lines(std::FILE* stream, const v1::JobStatus& status) {
  const auto plain = [&](const std::string& text) { return with_bar(stream, text, 0, 0); };
  if (const std::optional<int64_t> percent = percent_in(status.reason())) {
    const std::string reason = one_line(status.reason());
    const size_t amount = reason.rfind(':');
    return {plain(reason.substr(0, amount)),
            with_bar(stream, std::string(trim(reason.substr(amount + 1))), *percent, 100)};
  }
  if (!is_stepping(status)) return {plain(describe(status))};
  const int64_t step = status.progress().step();
  if (!task_of(status.task()).trains) return {with_bar(stream, describe(status), step, status.steps())};
  const Figures all(status);
  return {with_bar(stream, joined({all.step, all.epoch, all.outlook}), step, status.steps()),
          plain(joined({all.loss, all.update, all.speed}))};
}

std::string describe(const v1::ValidationPoint& point) {
  std::vector<std::string> sets;
  for (const auto& set : point.losses())
    sets.push_back(fmt::format("{} {:.4f}", one_line(set.first), set.second));
  std::ranges::sort(sets);
  return fmt::format("validation loss {:.4f} at step {}{}\n", point.loss(), point.step(),
                     sets.empty() ? "" : fmt::format(" ({})", join(sets, ", ")));
}

}  // namespace

ProgressDisplay::ProgressDisplay(std::FILE* stream) : stream_(stream), is_terminal_(can_redraw(stream)) {}

void ProgressDisplay::update(const v1::JobStatus& status) {
  clear_bar();
  show_news(status);
  if (!is_final(status.state()) || is_stepping(status)) {
    if (is_terminal_) {
      draw_bar(status);
    } else {
      print_line(status);
    }
  }
  std::fflush(stream_);
}

void ProgressDisplay::show_news(const v1::JobStatus& status) {
  // The failure that ends a job is told once, by finish().
  const int survived = status.failures_size() - (status.is_failing() ? 1 : 0);
  for (; failures_shown_ < survived; ++failures_shown_)
    show(stderr, to_text(status.failures(failures_shown_)));
  for (; notices_shown_ < status.notices_size(); ++notices_shown_)
    show_notice(status.notices(notices_shown_));
  for (const v1::ValidationPoint& point : status.progress().validations()) {
    if (point.step() <= validation_shown_) continue;
    validation_shown_ = point.step();
    show(stream_, describe(point));
  }
}

void ProgressDisplay::draw_bar(const v1::JobStatus& status) {
  const std::vector<std::string> lines = bar_lines(stream_, status);
  std::fputs(join(lines, "\n").c_str(), stream_);
  lines_drawn_ = lines.size();
}

void ProgressDisplay::print_line(const v1::JobStatus& status) {
  const bool is_counting = is_stepping(status) || percent_in(status.reason());
  const bool is_due = !is_counting || is_final(status.state()) || !last_count_at_ ||
                      seconds_since(*last_count_at_) >= kSecondsBetweenLines;
  const std::string line = describe(status);
  if (!is_due || std::exchange(last_line_, line) == line) return;
  last_count_at_ = is_counting ? std::optional(Clock::now()) : std::nullopt;
  show(stream_, line + "\n");
}

void ProgressDisplay::clear_bar() {
  for (; lines_drawn_ > 0; --lines_drawn_) {
    std::fputs(kClearLine, stream_);
    if (lines_drawn_ > 1) std::fputs(kLineUp, stream_);
  }
  std::fflush(stream_);
}

ExitStatus ProgressDisplay::finish(const v1::JobStatus& status) {
  if (std::exchange(lines_drawn_, 0) > 0) show(stream_, "\n");
  if (status.state() == v1::JOB_STATE_SUCCEEDED) {
    if (const std::string& summary = status.progress().summary(); !summary.empty())
      show(stream_, "\n" + summary + "\n");
    const bool made_a_model = task_of(status.task()).trains && status.progress().summary().empty();
    show(stream_,
         fmt::format("{} succeeded{}\n", status.name(),
                     made_a_model ? "; the model is in " + one_line(status.output()) + "/model" : ""));
    return kExitOk;
  }
  show(stderr, fmt::format("tlcoord: {} {}: {}\n", status.name(), name_of(status.state()),
                           one_line(status.reason())));
  if (status.state() == v1::JOB_STATE_FAILED && !status.failures().empty()) {
    const std::string& detail = status.failures().rbegin()->detail();
    if (const size_t tail = detail.find('\n'); tail != std::string::npos)
      show(stderr, fmt::format("its log ends:{}\n", detail.substr(tail)));
    show(stderr, status.failures().rbegin()->stacks());
  }
  return kExitFailed;
}

}  // namespace tlcoord
