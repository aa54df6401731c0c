#include "worker/keeper/program_files.h"

#include <unistd.h>

#include <array>

#include "common/base/json.h"
#include "common/base/log_file.h"
#include "common/base/text.h"
#include "common/plan/mesh.h"
#include "common/plan/plan_json.h"
#include "common/spec/job_check.h"

namespace tlcoord {
namespace {

constexpr int64_t kTailBytes = 4096;
constexpr std::string_view kTraceback = "Traceback (most recent call last)";
constexpr int64_t kProgressWindowBytes = 64 << 10;

// How Gloo, NCCL and PyTorch's store put it when the fault is another rank's.
constexpr std::array kPeerErrors = {"Connection closed by peer",
                                    "Connection reset by peer",
                                    "remote process exited",
                                    "ncclRemoteError",
                                    "DistNetworkError",
                                    "DistStoreError",
                                    "collective operation timeout",
                                    "gloo/transport/tcp"};

bool has(std::string_view text, std::string_view part) { return text.find(part) != std::string::npos; }

bool is_peer_error(std::string_view text) {
  return std::any_of(kPeerErrors.begin(), kPeerErrors.end(),
                     [&](const char* part) { return has(text, part); });
}

// Python's json.dumps writes NaN and Infinity bare, which JSON does not allow.
std::string quote_non_finite(std::string_view line) {
  std::string quoted;
  for (bool is_in_string = false; !line.empty();) {
    size_t length = is_in_string && line[0] == '\\' ? std::min<size_t>(2, line.size()) : 1;
    if (line[0] == '"') is_in_string = !is_in_string;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (!is_in_string && line.starts_with(word)) length = word.size();
    }
    quoted +=
        !is_in_string && length > 1 ? fmt::format("\"{}\"", line.substr(0, length)) : line.substr(0, length);
    line.remove_prefix(length);
  }
  return quoted;
}

// What torch.distributed.elastic's @record wrote, or "".
std::string recorded_traceback(const fs::path& path) {
  try {
    const Json file = parse_json_object(read_file(path, 1 << 20), path.native());
    const Json& stack = member(member(member(file, "message"), "extraInfo"), "py_callstack");
    const std::string text = stack.is_string() ? stack.get<std::string>() : "";
    return printable(trim(text.substr(text.size() - std::min<size_t>(text.size(), kTailBytes))));
  } catch (const InputError&) {
    return "";
  }
}

}  // namespace

ProgramFiles::ProgramFiles(const v1::RankStart& start)
    : start_(start), progress_file_(folder_.path() / "progress.jsonl", O_RDWR | O_CREAT) {
  File::create(folder_.path() / "plan.json").write(to_json(start.plan()));
  progress_.set_phase(v1::PHASE_TRAINING);
}

Environment ProgramFiles::environment(const HostPort& master) const {
  Environment all = current_environment();
  for (const auto& variable : start_.job().env()) {
    const std::string& name = variable.first;
    const bool is_workers = name == "TL_WORKER" || name == "CUDA_VISIBLE_DEVICES" ||
                            (name == "CUDA_DEVICE_ORDER" && !start_.gpus().empty());
    if (!is_workers) all[name] = variable.second;
  }
  const auto set = [&](const char* name, const auto& value) { all[name] = fmt::format("{}", value); };
  const v1::Command& command = start_.job().command();
  const Mesh mesh = Mesh::of(start_.plan());
  for (const char* name : {"RANK", "ROLE_RANK"}) set(name, start_.rank());
  for (const char* name : {"WORLD_SIZE", "ROLE_WORLD_SIZE"}) set(name, mesh.size());
  for (const char* name : {"TORCHELASTIC_RESTART_COUNT", "TL_ATTEMPT"}) set(name, start_.attempt().number());
  set("LOCAL_RANK", start_.local_rank());
  set("LOCAL_WORLD_SIZE", start_.local_world_size());
  set("GROUP_RANK", start_.node_rank());
  set("GROUP_WORLD_SIZE", start_.node_count());
  set("ROLE_NAME", command.role());
  set("MASTER_ADDR", master.host);
  set("MASTER_PORT", master.port);
  set("TORCHELASTIC_MAX_RESTARTS", start_.job().fault_tolerance().max_restarts());
  set("TORCHELASTIC_RUN_ID", command.run_id().empty() ? start_.attempt().job() : command.run_id());
  set("TORCHELASTIC_ERROR_FILE", (folder_.path() / "error.json").string());
  set("TORCHELASTIC_USE_AGENT_STORE", "False");
  set("TL_JOB_ID", start_.attempt().job());
  set("TL_OUTPUT", start_.job().output());
  set("TL_DP_RANK", mesh.coordinate_of(start_.rank()).dp);
  set("TL_TP_RANK", mesh.coordinate_of(start_.rank()).tp);
  set("TL_PP_RANK", mesh.coordinate_of(start_.rank()).pp);
  set("TL_PLAN_FILE", (folder_.path() / "plan.json").string());
  set("TL_PROGRESS_FILE", progress_file_.path().string());
  set("PWD", command.workdir());
  all.emplace("OMP_NUM_THREADS", std::to_string(start_.threads()));
  all.emplace("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
  all.emplace("PYTHONUNBUFFERED", "1");
  if (const std::string interface = interface_with(start_.address()); !interface.empty()) {
    all.emplace("NCCL_SOCKET_IFNAME", "=" + interface);
    all.emplace("GLOO_SOCKET_IFNAME", interface);
  }
  return all;
}

std::optional<v1::Progress> ProgramFiles::take_progress() {
  const int64_t size = progress_file_.size();
  // A program that opens it afresh each time makes it shorter.
  const int64_t from = std::max(size < progress_read_ ? 0 : progress_read_, size - kProgressWindowBytes);
  std::vector<std::string> lines = split(progress_file_.read_at(from, size - from), '\n');
  progress_read_ = size - std::ssize(lines.back());
  lines.pop_back();
  trim_log(progress_file_.fd(), kProgressWindowBytes);
  for (const std::string& line : lines) {
    try {
      const Json json = parse_json_object(quote_non_finite(line), "TL_PROGRESS_FILE");
      if (member(json, "step").is_number_integer()) progress_.set_step(json["step"]);
      progress_.set_phase(v1::PHASE_TRAINING);
      for (const v1::Phase phase : {v1::PHASE_VALIDATING, v1::PHASE_SAVING}) {
        if (member(json, "phase") == kPhaseNames[phase]) progress_.set_phase(phase);
      }
      if (member(json, "loss").is_number()) progress_.set_loss(json["loss"]);
      for (const char* word : {"NaN", "Infinity", "-Infinity"}) {
        if (member(json, "loss") == word) progress_.set_loss(std::stod(word));
      }
      if (member(json, "tokens_per_second").is_number())
        progress_.set_tokens_per_second(json["tokens_per_second"]);
    } catch (const InputError&) {
      continue;  // the program may write other lines
    }
  }
  return lines.empty() ? std::nullopt : std::optional(progress_);
}

bool ProgramFiles::shows_own_error() const {
  const std::string text =
      tail_of_log(STDERR_FILENO, kTailBytes) + recorded_traceback(folder_.path() / "error.json");
  return has(text, kTraceback) && !is_peer_error(text.substr(text.rfind(kTraceback)));
}

void ProgramFiles::explain(v1::ProgramEnd& end, int master_port) const {
  const std::string tail = tail_of_log(STDERR_FILENO, kTailBytes);
  const std::string recorded = recorded_traceback(folder_.path() / "error.json");
  end.set_traceback(!recorded.empty() ? recorded : tail);
  if (end.traceback().empty()) end.set_traceback(tail_of_log(STDOUT_FILENO, kTailBytes));
  // An earlier error that the program survived does not count. An abort ends with a long list of frames.
  const size_t last_line = end.signal() == SIGABRT ? 0 : tail.rfind('\n') + 1;
  const std::string last_words = tail.substr(has(tail, kTraceback) ? tail.rfind(kTraceback) : last_line);
  end.set_blames_peer((end.signal() == 0 || end.signal() == SIGABRT) && is_peer_error(last_words));
  end.set_lost_port(start_.rank() == 0 && has(tail, std::to_string(master_port)) &&
                    has(to_lower(tail), "address already in use"));
}

}  // namespace tlcoord
