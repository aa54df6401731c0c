#include "common/spec/job_text.h"

#include <algorithm>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/spec/job_check.h"
#include "common/spec/names.h"
#include "proto/attempt.proto.h"
#include "proto/job/collectives.proto.h"
#include "proto/job/command.proto.h"
#include "proto/job/communication.proto.h"
#include "proto/job/data.proto.h"
#include "proto/job/export.proto.h"
#include "proto/job/fault_tolerance.proto.h"
#include "proto/job/generate.proto.h"
#include "proto/job/hardware.proto.h"
#include "proto/job/lora.proto.h"
#include "proto/job/memory.proto.h"
#include "proto/job/model.proto.h"
#include "proto/job/monitoring.proto.h"
#include "proto/job/optimizer.proto.h"
#include "proto/job/parallel.proto.h"
#include "proto/job/resources.proto.h"
#include "proto/job/train.proto.h"

namespace tlcoord {
namespace {

using Document = OrderedJson;

// A null stands for a key that is left out.
template <typename Value>
Document if_set(const Value& value) {
  return value != Value() ? Document(value) : Document();
}

Document or_auto(int64_t value) { return value != 0 ? Document(value) : Document("auto"); }

template <typename List>
Document list_of(const List& values) {
  return values.empty() ? Document() : Document(std::vector(values.begin(), values.end()));
}

std::string in_largest_unit(int64_t value, std::initializer_list<std::pair<int64_t, const char*>> units) {
  const auto* unit = std::ranges::find_if(
      units, [&](const auto& each) { return each.first == 1 || (value > 0 && value % each.first == 0); });
  return fmt::format("{}{}", value / unit->first, unit->second);
}

std::string time_of(int64_t ms) {
  return in_largest_unit(ms, {{3'600'000, "h"}, {60'000, "m"}, {1000, "s"}, {1, "ms"}});
}

Document size_if_set(int64_t bytes) {
  if (bytes == 0) return nullptr;
  return in_largest_unit(bytes, {{1 << 30, "GiB"}, {1 << 20, "MiB"}, {1 << 10, "KiB"}, {1, "B"}});
}

Document resources_of(const v1::Resources& resources) {
  const Document range = {{"min", resources.min_world_size()}, {"max", resources.world_size()}};
  return {{"world_size", resources.min_world_size() != 0 ? range : if_set(resources.world_size())},
          {"device", name_of(resources.device())},
          {"ranks_per_node", if_set(resources.ranks_per_node())},
          {"nodes", list_of(resources.nodes())},
          {"gpu_ids", list_of(resources.gpu_ids())},
          {"threads_per_rank", or_auto(resources.threads_per_rank())},
          {"memory", size_if_set(resources.memory_bytes())},
          {"max_memory_per_device", size_if_set(resources.max_memory_per_device_bytes())}};
}

Document parallel_of(const v1::Parallel& parallel) {
  if (parallel.is_auto()) return "auto";
  if (parallel.is_unstated()) return {};
  Document order;
  for (const int axis : parallel.order()) order.push_back(name_of(static_cast<v1::MeshAxis>(axis)));
  return {{"dp", if_set(parallel.dp())},
          {"tp", parallel.tp()},
          {"pp", parallel.pp()},
          {"cp", std::max(1, parallel.cp())},
          {"ep", if_set(parallel.ep())},
          {"zero", parallel.has_zero() ? Document(parallel.zero()) : Document("auto")},
          {"zero_group", if_set(parallel.zero_group())},
          {"sequence_parallel",
           parallel.has_sequence_parallel() ? Document(parallel.sequence_parallel()) : Document("auto")},
          {"schedule", name_of(parallel.schedule())},
          {"virtual_stages", if_set(parallel.virtual_stages())},
          {"order", order}};
}

Document model_of(const v1::ModelSource& model) {
  if (!model.name().empty())
    return {{"name", model.name()},
            {"revision", model.commit().empty() ? model.revision() : model.commit()},
            {"adapter", if_set(model.adapter())}};
  return {{"path", if_set(model.path())}, {"adapter", if_set(model.adapter())}};
}

Document lora_of(const v1::Lora& lora) {
  return {{"rank", lora.rank()},
          {"alpha", lora.alpha()},
          {"targets", lora.targets().empty() ? "all" : list_of(lora.targets())},
          {"rslora", lora.rslora()}};
}

Document data_of(const v1::Data& data) {
  Document train = list_of(data.train());
  for (int i = 0; i < data.train_weights_size(); ++i)
    train[i] = {{"path", data.train(i)}, {"weight", data.train_weights(i)}};
  Document validation = data.validation_names().empty() ? list_of(data.validation()) : Document();
  for (int i = 0; i < data.validation_names_size(); ++i)
    validation[data.validation_names(i)].push_back(data.validation(i));
  return {{"train", train},
          {"validation", validation},
          {"validation_split", if_set(data.validation_split())},
          {"format", name_of(data.format())},
          {"tokenizer", data.tokenizer()},
          {"sequence_length", if_set(data.sequence_length())},
          {"shuffle", data.shuffle()},
          {"document_mask", data.document_mask()},
          {"loss_on", name_of(data.loss_on())},
          {"chat_template", if_set(data.chat_template())},
          {"chat_date", if_set(data.chat_date())}};
}

Document steps_or_percent(int64_t steps, double percent) {
  return percent > 0 ? Document(fmt::format("{}%", percent)) : Document(steps);
}

Document train_of(const v1::Train& train) {
  const v1::Optimizer& optimizer = train.optimizer();
  const v1::DynamicBatching& batching = train.dynamic_batching();
  // What follows from the epochs is left out, so that it follows again if they are raised.
  const bool by_epochs = train.epochs() > 0;
  const bool is_wsd = optimizer.schedule() == v1::RATE_SCHEDULE_WSD;
  return {
      {"steps", by_epochs ? Document() : Document(train.steps())},
      {"epochs", if_set(train.epochs())},
      {"global_batch_size", train.global_batch_size()},
      {"micro_batch_size", or_auto(train.micro_batch_size())},
      {"seed", train.seed()},
      {"validate_every", if_set(train.validate_every())},
      {"deterministic", !train.is_nondeterministic()},
      {"on_data_change", train.continues_on_other_data() ? "continue" : "refuse"},
      {"router_aux_loss", train.has_router_aux_loss() ? Document(train.router_aux_loss()) : Document()},
      {"optimizer",
       {{"lr", optimizer.lr()},
        {"betas", {optimizer.beta1(), optimizer.beta2()}},
        {"eps", optimizer.eps()},
        {"weight_decay", optimizer.weight_decay()},
        {"grad_clip", optimizer.grad_clip()},
        {"schedule", name_of(optimizer.schedule())},
        {"warmup_steps", steps_or_percent(optimizer.warmup_steps(), optimizer.warmup_percent())},
        {"cooldown_steps",
         is_wsd ? steps_or_percent(optimizer.cooldown_steps(), optimizer.cooldown_percent()) : Document()},
        {"decay_steps", (by_epochs || optimizer.schedule() == v1::RATE_SCHEDULE_CONSTANT) &&
                                optimizer.decay_steps() == train.steps()
                            ? Document()
                            : Document(optimizer.decay_steps())},
        {"min_lr", optimizer.min_lr()}}},
      {"dynamic_batching",
       {{"enabled", batching.enabled()},
        {"min_micro_batch_size", batching.min_micro_batch_size()},
        {"max_micro_batch_size", or_auto(batching.max_micro_batch_size())},
        {"every", batching.every()}}}};
}

Document communication_of(const v1::Communication& communication) {
  const bool is_plug_in = communication.backend() == v1::BACKEND_PLUG_IN;
  const v1::Compression& compression = communication.compression();
  return {{"backend", is_plug_in ? communication.plug_in() : name_of(communication.backend())},
          {"sync", name_of(communication.sync())},
          {"algorithm", name_of(communication.algorithm())},
          {"bucket_size", size_if_set(communication.bucket_bytes())},
          {"max_chunk_size", size_if_set(communication.max_chunk_bytes())},
          {"overlap", communication.overlap()},
          {"timeout", time_of(communication.timeout_ms())},
          {"compression",
           {{"type", name_of(compression.type())},
            {"error_feedback", !compression.drops_errors()},
            {"bits", if_set(compression.bits())},
            {"ratio", if_set(compression.ratio())},
            {"rank", if_set(compression.rank())}}}};
}

Document fault_tolerance_of(const v1::FaultTolerance& tolerance) {
  Document timeouts;
  for (int phase = 0; phase < v1::Phase_ARRAYSIZE; ++phase) {
    if (!tolerance.progress_timeout_ms().contains(phase)) continue;
    const int64_t ms = tolerance.progress_timeout_ms().at(phase);
    timeouts[name_of(static_cast<v1::Phase>(phase))] = ms != 0 ? time_of(ms) : "never";
  }
  return {
      {"max_restarts", tolerance.max_restarts()},
      {"forgive_after", time_of(tolerance.forgive_after_ms())},
      {"checkpoint_every", tolerance.has_checkpoint_every_steps()
                               ? Document(tolerance.checkpoint_every_steps())
                               : Document(time_of(tolerance.checkpoint_every_ms()))},
      {"keep_checkpoints", tolerance.keep_checkpoints()},
      {"snapshot_every", tolerance.never_snapshots() ? "never" : or_auto(tolerance.snapshot_every_steps())},
      {"progress_timeout", timeouts.is_null() ? "auto" : timeouts},
      {"grace_period", tolerance.is_grace_automatic() ? "auto" : time_of(tolerance.grace_period_ms())},
      {"warm_restart", !tolerance.restarts_cold()}};
}

Document hardware_of(const v1::Hardware& hardware) {
  return {{"gpu", if_set(hardware.gpu())},
          {"teraflops", if_set(hardware.teraflops())},
          {"memory_bandwidth", size_if_set(hardware.memory_bytes_per_second())},
          {"link_bandwidth", size_if_set(hardware.link_bytes_per_second())},
          {"network_bandwidth", size_if_set(hardware.network_bytes_per_second())}};
}

Document monitoring_of(const v1::Monitoring& monitoring) {
  const Document steps = {monitoring.first_traced_step(), monitoring.last_traced_step()};
  return {{"enabled", !monitoring.disabled()},
          {"interval", time_of(monitoring.interval_ms())},
          {"trace_steps", monitoring.first_traced_step() != 0 ? steps : Document()},
          {"tensorboard", !monitoring.omits_tensorboard()}};
}

Document without_nulls(const Document& section) {
  if (!section.is_object()) return section;
  Document kept;
  for (const auto& [key, value] : section.items()) {
    if (Document inner = without_nulls(value); !inner.is_null()) kept[key] = std::move(inner);
  }
  return kept;
}

// Words stand bare. All else is written as JSON, which YAML reads.
std::string scalar_text(const Document& value) {
  constexpr std::string_view kWordCharacters =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_./-";
  if (value.is_string()) {
    const auto& text = value.get_ref<const std::string&>();
    const bool is_word = text.size() > 1 && text.find_first_not_of(kWordCharacters) == std::string::npos;
    if (is_word && to_lower(text) != "null") return text;
  }
  const std::string json = value.dump();
  return printable(json) == json ? json : value.dump(-1, ' ', true);
}

void append_section(const Document& section, const std::string& indent, std::string& yaml) {
  for (const auto& [key, value] : section.items()) {
    const bool is_section = value.is_object() && !value.empty();
    yaml += fmt::format("{}{}:{}\n", indent, scalar_text(key), is_section ? "" : " " + scalar_text(value));
    if (is_section) append_section(value, indent + "  ", yaml);
  }
}

Document document_of(const v1::Job& job) {
  Document document = without_nulls(
      {{"name", job.name()},
       {"output", job.output()},
       {"priority", job.priority()},
       {"time_limit", job.time_limit_ms() != 0 ? Document(time_of(job.time_limit_ms())) : Document()},
       {"precision", name_of(job.precision())},
       {"model", model_of(job.model())},
       {"lora", job.has_lora() ? lora_of(job.lora()) : Document()},
       {"data", data_of(job.data())},
       {"train", train_of(job.train())},
       {"export",
        {{"dtype", name_of(job.export_options().dtype())}, {"merge", !job.export_options().skips_merge()}}},
       {"resources", resources_of(job.resources())},
       {"parallel", parallel_of(job.parallel())},
       {"memory",
        {{"strategy", name_of(job.memory().strategy())},
         {"gradient_checkpointing", job.memory().gradient_checkpointing()},
         {"offload", job.memory().has_offload() ? Document(name_of(job.memory().offload())) : Document()}}},
       {"hardware", hardware_of(job.hardware())},
       {"communication", communication_of(job.communication())},
       {"fault_tolerance", fault_tolerance_of(job.fault_tolerance())},
       {"monitoring", monitoring_of(job.monitoring())}});
  if (task_of(job).has_model && job.model().name().empty() && job.model().path().empty())
    document["model"]["config"] = Document::parse(job.model().config_json());
  return document;
}

// The keys that a training job does not have.
Document keys_of_other_tasks(const v1::Job& job) {
  const v1::Generate& generate = job.generate();
  return without_nulls({{"command", list_of(job.command().words())},
                        {"workdir", if_set(job.command().workdir())},
                        {"upload", if_set(job.has_upload())},
                        {"after", list_of(job.after())},
                        {"collectives", {{"max_size", size_if_set(job.collectives().max_bytes())}}},
                        {"generate",
                         {{"prompts", generate.prompts()},
                          {"max_new_tokens", generate.max_new_tokens()},
                          {"temperature", generate.temperature()},
                          {"top_k", if_set(generate.top_k())},
                          {"top_p", generate.top_p()},
                          {"seed", generate.seed()},
                          {"max_batch_size", or_auto(generate.max_batch_size())}}}});
}

void append_settings(const Document& section, const std::string& prefix,
                     const std::vector<std::string>& ignored,
                     std::vector<std::pair<std::string, std::string>>& settings) {
  for (const auto& [name, value] : section.items()) {
    const std::string key = prefix + name;
    if (std::ranges::count(ignored, key) > 0) continue;
    if (value.is_object()) {
      append_settings(value, key + ".", ignored, settings);
    } else {
      settings.emplace_back(key, value.is_string()
                                     ? value.get<std::string>()
                                     : value.dump(-1, ' ', false, Document::error_handler_t::replace));
    }
  }
}

}  // namespace

OrderedJson job_document(const v1::Job& job) {
  TL_ASSERT(task_of(job).trains);
  return document_of(job);
}

std::vector<std::pair<std::string, std::string>> job_settings(const v1::Job& job) {
  const Task& task = task_of(job);
  std::vector<std::string> ignored = task.ignored_keys;
  if (!task.has_model) ignored.insert(ignored.end(), {"model", "data", "train"});
  std::vector<std::pair<std::string, std::string>> settings = {{"task", task.name}};
  append_settings(keys_of_other_tasks(job), "", ignored, settings);
  append_settings(document_of(job), "", ignored, settings);
  return settings;
}

std::string job_yaml(const v1::Job& job) {
  std::string yaml;
  append_section(job_document(job), "", yaml);
  return yaml;
}

}  // namespace tlcoord
