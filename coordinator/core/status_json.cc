#include "coordinator/core/status_json.h"

#include <cmath>

#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/plan/mesh.h"
#include "common/spec/names.h"
#include "coordinator/core/job_status.h"
#include "proto/stacks.proto.h"

namespace tlcoord {
namespace {

template <typename Items, typename Convert>
OrderedJson list_of(const Items& items, Convert convert) {
  OrderedJson list = OrderedJson::array();
  for (const auto& item : items) list.push_back(convert(item));
  return list;
}

OrderedJson stats_of(const v1::JobStatus& status) {
  const v1::Counters& counters = status.progress().counters();
  const auto communications = static_cast<double>(std::max<int64_t>(1, counters.communications()));
  return {{"communications", counters.communications()},
          {"bytes_communicated", counters.bytes_communicated()},
          {"gradient_syncs", counters.gradient_syncs()},
          {"mean_communication_ms", 1000 * counters.communication_seconds() / communications},
          {"load_imbalance", status.load_imbalance()}};
}

OrderedJson json_of(const v1::Stall& stall) {
  return {{"rank", stall.has_rank() ? OrderedJson(stall.rank()) : nullptr},
          {"node", stall.has_rank() ? OrderedJson(stall.node()) : nullptr},
          {"location", stall.location()},
          {"detail", stall.detail()},
          {"seconds", stall.seconds()}};
}

OrderedJson json_of(const v1::Failure& failure) {
  return {{"attempt", failure.attempt()},
          {"rank", failure.node().empty() ? nullptr : OrderedJson(failure.rank())},
          {"node", failure.node().empty() ? nullptr : OrderedJson(failure.node())},
          {"cause", name_of(failure.cause())},
          {"detail", failure.detail()},
          {"stacks", failure.stacks()},
          {"time", failure.time_ms() != 0 ? OrderedJson(failure.time_ms() / 1e3) : nullptr},
          {"step", failure.step()},
          {"recovery_seconds",
           failure.has_recovery_seconds() ? OrderedJson(failure.recovery_seconds()) : nullptr}};
}

OrderedJson json_of(const v1::ThreadStack& thread) {
  const auto frame_json = [](const v1::Frame& frame) -> OrderedJson {
    return {{"file", frame.file()}, {"line", frame.line()}, {"function", frame.function()}};
  };
  return {{"kind", name_of(thread.kind())}, {"frames", list_of(thread.frames(), frame_json)}};
}

OrderedJson time_or_null(int64_t unix_ms) { return unix_ms != 0 ? OrderedJson(unix_ms / 1e3) : nullptr; }
OrderedJson text_or_null(const std::string& text) { return text.empty() ? nullptr : OrderedJson(text); }

// Who runs what, and since when.
OrderedJson origin_of(const v1::JobStatus& status) {
  const auto holder_json = [](const v1::Holder& holder) -> OrderedJson {
    return {{"owner", holder.owner()},
            {"devices", holder.devices()},
            {"jobs", list_of(holder.jobs(), std::identity())}};
  };
  return {{"submitted_at", time_or_null(status.submitted_ms())},
          {"started_at", time_or_null(status.started_ms())},
          {"ended_at", time_or_null(status.ended_ms())},
          {"priority", status.priority()},
          {"user", text_or_null(status.unix_user())},
          {"after", list_of(status.after(), std::identity())},
          {"queue_position", status.queue_position() > 0 ? OrderedJson(status.queue_position()) : nullptr},
          {"held_by", list_of(status.holders(), holder_json)},
          {"preemptions", status.preemptions()},
          {"cancelled_by", text_or_null(status.cancelled_by())},
          {"command", status.command().empty() ? nullptr : list_of(status.command(), std::identity())},
          {"workdir", text_or_null(status.workdir())},
          {"upload", text_or_null(status.upload())},
          {"commit", text_or_null(status.code().commit())},
          {"has_local_changes", status.code().has_local_changes()},
          {"code_changed", status.has_code_changed()}};
}

OrderedJson check_of(const v1::NodeStatus& node) {
  const auto gpu_of = [](const auto& each) {
    return each.has_gpu_id() ? OrderedJson(each.gpu_id()) : nullptr;
  };
  const auto device_json = [&](const v1::DeviceCheck& device) -> OrderedJson {
    return {{"gpu", gpu_of(device)},
            {"model", device.model()},
            {"skipped", text_or_null(device.why_skipped())},
            {"flops", device.flops()},
            {"copy_bytes_per_second", device.copy_bytes_per_second()},
            {"step_checksum", to_hex(device.step_checksum())}};
  };
  const auto link_json = [](const v1::LinkCheck& link) -> OrderedJson {
    return {{"peer", link.peer()},
            {"works", link.fault().empty()},
            {"bytes_per_second", link.bytes_per_second()}};
  };
  const auto finding_json = [&](const v1::Finding& finding) -> OrderedJson {
    return {{"kind", name_of(finding.kind())}, {"gpu", gpu_of(finding)}, {"text", finding.text()}};
  };
  return {{"name", node.info().name()},
          {"state", name_of(node.state())},
          {"ok", node.findings().empty()},
          {"findings", list_of(node.findings(), finding_json)},
          {"devices", list_of(node.check().devices(), device_json)},
          {"links", list_of(node.check().links(), link_json)}};
}

std::string print(const OrderedJson& json) { return json.dump(2) + "\n"; }

}  // namespace

OrderedJson json_of(const v1::JobStatus& status) {
  const v1::Progress& progress = status.progress();
  const auto rank_json = [&](const v1::RankStatus& rank) -> OrderedJson {
    const Coordinate at = Mesh::of(status.plan()).coordinate_of(rank.rank());
    return {{"rank", rank.rank()},
            {"node", rank.node()},
            {"pid", rank.pid() != 0 ? OrderedJson(rank.pid()) : nullptr},
            {"dp", at[Axis::kDp]},
            {"tp", at[Axis::kTp]},
            {"pp", at[Axis::kPp]},
            {"cp", at[Axis::kCp]},
            {"device", device_of(rank)},
            {"state", name_of(rank.state())},
            {"threads", rank.threads()},
            {"phase", name_of(rank.phase())},
            {"step", rank.step()},
            {"collectives", rank.position().collectives()},
            {"waiting_in", rank.position().waiting_in()},
            {"resident_memory", rank.resident_bytes()},
            {"warm_restart_ready", rank.spare().is_ready()},
            {"spare_memory", rank.spare().resident_bytes()}};
  };
  const auto straggler_json = [](const v1::Straggler& straggler) -> OrderedJson {
    return {{"rank", straggler.rank()},
            {"node", straggler.node()},
            {"compute_seconds", straggler.compute_seconds()},
            {"expected_seconds", straggler.expected_seconds()}};
  };
  OrderedJson json = {
      {"id", status.id()},
      {"name", status.name()},
      {"owner", status.owner()},
      {"state", name_of(status.state())},
      {"reason", status.reason()},
      {"attempt", status.attempt()},
      {"restarts", status.restarts()},
      {"step", progress.step()},
      {"steps", status.steps()},
      {"snapshot_step", progress.snapshot_step()},
      {"loss", progress.has_loss() ? OrderedJson(progress.loss()) : nullptr},
      {"loss_is_finite", std::isfinite(progress.loss())},
      {"validation_loss", progress.has_validation_loss() ? OrderedJson(progress.validation_loss()) : nullptr},
      {"epoch", progress.has_epoch() ? OrderedJson(progress.epoch()) : nullptr},
      {"lr", progress.has_lr() ? OrderedJson(progress.lr()) : nullptr},
      {"grad_norm", progress.has_gradient_norm() ? OrderedJson(progress.gradient_norm()) : nullptr},
      {"aux_loss", progress.has_routing() ? OrderedJson(progress.routing().aux_loss()) : nullptr},
      {"max_expert_load",
       progress.has_routing() ? OrderedJson(progress.routing().max_expert_load()) : nullptr},
      {"min_expert_load",
       progress.has_routing() ? OrderedJson(progress.routing().min_expert_load()) : nullptr},
      {"tokens_per_second", progress.tokens_per_second()},
      {"world_size", status.world_size()},
      {"output", status.output()},
      {"summary", progress.summary()},
      {"ranks", list_of(status.ranks(), rank_json)},
      {"failures", list_of(status.failures(), [](const v1::Failure& failure) { return json_of(failure); })},
      {"stall", status.has_stall() ? json_of(status.stall()) : nullptr},
      {"stragglers", list_of(status.stragglers(), straggler_json)},
      {"notices", list_of(status.notices(), std::identity())},
      {"stats", stats_of(status)}};
  json.update(origin_of(status));
  return json;
}

std::string to_json(const v1::JobStatus& status) { return print(json_of(status)); }

std::string to_json(const v1::StackReport& report) {
  const auto group_json = [](const v1::StackGroup& group) -> OrderedJson {
    return {
        {"ranks", list_of(group.ranks(), std::identity())},
        {"location", group.location()},
        {"waiting_in", group.waiting_in()},
        {"problem", group.problem()},
        {"threads", list_of(group.threads(), [](const v1::ThreadStack& thread) { return json_of(thread); })}};
  };
  return print({{"job", report.job()},
                {"attempt", report.attempt()},
                {"time", report.time_ms() != 0 ? OrderedJson(report.time_ms() / 1e3) : nullptr},
                {"is_stored", report.is_stored()},
                {"stall", report.has_stall() ? json_of(report.stall()) : nullptr},
                {"groups", list_of(report.groups(), group_json)},
                {"omitted_ranks", report.omitted_ranks()}});
}

std::string to_json(const std::vector<v1::JobStatus>& jobs) {
  return print(list_of(jobs, [](const v1::JobStatus& status) { return json_of(status); }));
}

std::string to_json(const v1::NodeList& nodes) { return print(json_of(nodes)); }

std::string checks_to_json(const v1::NodeList& nodes) { return print(list_of(nodes.nodes(), check_of)); }

OrderedJson json_of(const v1::NodeList& nodes) {
  return list_of(nodes.nodes(), [](const v1::NodeStatus& node) -> OrderedJson {
    const v1::NodeInfo& info = node.info();
    const auto gpu_json = [&free = node.free_gpu_ids()](const v1::Gpu& gpu) -> OrderedJson {
      return {{"id", gpu.id()},
              {"uuid", gpu.uuid()},
              {"name", gpu.name()},
              {"memory", gpu.memory_bytes()},
              {"compute_capability", gpu.compute_capability() / 10.0},
              {"free", std::count(free.begin(), free.end(), gpu.id()) > 0}};
    };
    return {{"name", info.name()},
            {"state", name_of(node.state())},
            {"address", info.address()},
            {"cpu_slots", info.cpu_slots()},
            {"gpus", list_of(info.gpus(), gpu_json)},
            {"why_no_gpus", info.why_no_gpus()},
            {"free_cpu_slots", node.free_cpu_slots()},
            {"memory", info.memory_bytes()},
            {"snapshot_memory", info.snapshot_memory_bytes()},
            {"snapshot_bytes", node.snapshot_bytes()},
            {"reason", node.reason()},
            {"is_being_checked", node.is_being_checked()}};
  });
}

}  // namespace tlcoord
