#include "common/output/output_folder.h"

#include <fmt/chrono.h>

#include "common/base/text.h"
#include "common/base/units.h"
#include "common/output/event_files.h"
#include "common/spec/job_text.h"
#include "common/weights/export.h"

namespace tlcoord {
namespace {

constexpr std::string_view kHeading = "# Written by tlcoord";
constexpr const char* kEarlierRuns = "earlier-runs";

const std::map<std::string, std::string_view> kBeginnings = {
    {kMetricsName, R"({"step":)"},
    {kEvaluationName, "{\n \"loss\""},
    {kTraceName, R"({"displayTimeUnit":"ms","traceEvents")"},
    {kCollectivesName, "{\n \"backend\""},
    {"job.yaml", kHeading},
    {"tlcoord-job.yaml", kHeading},
    {"run.log", kHeading},
    {"tlcoord-run.log", kHeading}};

bool is_checkpoint_name(const std::string& name) {
  return name.starts_with("step-") && name.find("-gen-") != std::string::npos;
}

bool is_ours(const fs::path& output, const std::string& name) {
  const fs::path path = output / name;
  if (!path_exists(path)) return false;
  if (name == kModelName || name == kAdapterName || name == kBestName) return holds_our_export(path);
  if (name == "checkpoints") return std::ranges::any_of(list_folder(path), is_checkpoint_name);
  if (name == kTensorBoardName) return !list_event_files(path).empty();
  if (name == kCompletionsName) return path_exists(output / kCompletionsSettingsName);
  if (!kBeginnings.contains(name)) return name == kRunRecordName || name == kCompletionsSettingsName;
  if (!fs::is_regular_file(path)) return false;
  const std::string start = File::open_to_read(path).read_at(0, 256);
  if (name != kMetricsName) return start.starts_with(kBeginnings.at(name));
  // A kill may have cut the first line short.
  const bool is_cut = start.find_first_of("}\n") == std::string::npos &&
                      kBeginnings.at(name).starts_with(start.substr(0, kBeginnings.at(name).size()));
  return is_cut ||
         (start.starts_with(kBeginnings.at(name)) && start.find(R"("generation":)") != std::string::npos);
}

bool is_free(const fs::path& output, const std::string& name) {
  return !path_exists(output / name) || is_ours(output, name);
}

fs::path own_file(const fs::path& output, const std::string& name) {
  const std::string other = "tlcoord-" + name;
  if (is_free(output, name) && !is_ours(output, other)) return output / name;
  require_ours(output, other.c_str());
  return output / other;
}

// Moves only tlcoord's checkpoints, since the user may keep other files in the same folder.
void move_checkpoints(const fs::path& from, const fs::path& to) {
  make_folders(to);
  for (const std::string& name : list_folder(from)) {
    if (is_checkpoint_name(name)) move_folder(from / name, to / name);
  }
}

void move_event_files(const fs::path& from, const fs::path& to) {
  make_folders(to);
  for (const std::string& name : list_event_files(from)) rename_durably(from / name, to / name);
}

}  // namespace

void require_ours(const fs::path& output, const char* name) {
  if (is_free(output, name)) return;
  throw InputError("{} is there already, and tlcoord did not write it; move it, or choose another output",
                   (output / name).string());
}

bool is_job_output(const fs::path& output, const fs::path& path) {
  if (!is_within(path, output) || path == output) return false;
  const std::string first = *path.lexically_relative(output).begin();
  const bool is_cached = first == "cache" && (path.extension() == ".tokens" || path.extension() == ".index");
  return is_cached || first == kEarlierRuns || is_ours(output, first);
}

fs::path job_file_in(const fs::path& output) { return own_file(output, "job.yaml"); }

void write_job_file(const v1::Job& job) {
  std::string text = fmt::format("{} {}: the job as it ran last. run.log has any earlier settings.\n",
                                 kHeading, TLCOORD_VERSION);
  std::vector<std::string> names;
  for (const auto& variable : job.env()) names.push_back(one_line(variable.first));
  std::sort(names.begin(), names.end());
  if (!names.empty())
    text += fmt::format("# It also had env values, which are left out: {}\n", join(names, ", "));
  write_file_atomically(job_file_in(job.output()), text + job_yaml(job));
}

void refuse_moved_job_file(const fs::path& job_file, const fs::path& output) {
  const fs::path folder = fs::absolute(job_file).parent_path();
  std::error_code missing;
  if (!job_file.string().ends_with("job.yaml") || !is_visible(folder / kRunRecordName) ||
      !is_ours(folder, job_file.filename()) || fs::equivalent(folder, output, missing))
    return;
  throw InputError(
      "{} describes the run beside it, but its output is {}; pass --set output=. to go on with this copy",
      job_file.string(), output.string());
}

void log_run(const fs::path& output, const std::string& claim, const std::vector<std::string>& lines) {
  constexpr int64_t kTailBytes = 1 << 20;
  const fs::path path = own_file(output, "run.log");
  if (!path_exists(path)) write_file_atomically(path, fmt::format("{}. Times are UTC.\n", kHeading));
  File log(path, O_RDWR | O_APPEND);
  const std::string tail = log.read_at(std::max<int64_t>(0, log.size() - kTailBytes), kTailBytes);
  std::string text = tail.ends_with('\n') ? "" : "\n";
  for (const std::string& line : lines) {
    const std::string entry = fmt::format(" {}: {}\n", claim, one_line(line));
    if (tail.find(entry) == std::string::npos)
      text += fmt::format("{:%Y-%m-%d %H:%M:%S}{}", fmt::gmtime(std::time(nullptr)), entry);
  }
  log.write(text);
}

fs::path set_aside(const fs::path& output, const Task& task) {
  std::vector<std::string> names = task.output_files;
  std::erase_if(names, [&](const std::string& name) { return !is_ours(output, name); });
  if (names.empty()) return {};

  int64_t number = 1;
  for (const std::string& name : list_folder(output / kEarlierRuns))
    number = std::max(number, parse_integer(name).value_or(0) + 1);
  fs::path aside = output / kEarlierRuns / std::to_string(number);
  make_folders(aside);
  for (const std::string& name : names) {
    if (name == "checkpoints") {
      move_checkpoints(output / name, aside / name);
    } else if (name == kTensorBoardName) {
      move_event_files(output / name, aside / name);
    } else if (fs::is_directory(output / name)) {
      move_folder(output / name, aside / name);
    } else {
      rename_durably(output / name, aside / name);
    }
  }
  sync_folder(output);
  return aside;
}

}  // namespace tlcoord
