#include "common/spec/job_schema.h"

#include <algorithm>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/spec/foreign_keys.h"

namespace tlcoord {
namespace {

struct SectionKeys {
  std::string path;  // empty for the top level
  std::vector<std::string> keys;
};

const std::vector<SectionKeys>& all_sections() {
  static const std::vector<SectionKeys> kSections = {
      {"", {"name",        "task",       "output",        "priority", "time_limit",
            "precision",   "resources",  "parallel",      "model",    "data",
            "train",       "generate",   "communication", "memory",   "fault_tolerance",
            "collectives", "monitoring", "command",       "env",      "workdir",
            "hardware",    "lora",       "export",        "upload",   "after"}},
      {"resources",
       {"world_size", "device", "ranks_per_node", "nodes", "gpu_ids", "threads_per_rank",
        "max_memory_per_device", "memory"}},
      {"parallel",
       {"dp", "tp", "pp", "cp", "ep", "zero", "zero_group", "sequence_parallel", "schedule", "virtual_stages",
        "order"}},
      {"model", {"name", "revision", "path", "config", "adapter"}},
      {"lora", {"rank", "alpha", "targets", "rslora"}},
      {"export", {"dtype", "merge"}},
      {"data",
       {"train", "validation", "format", "tokenizer", "sequence_length", "shuffle", "validation_split",
        "loss_on", "document_mask", "chat_template", "chat_date"}},
      {"train",
       {"steps", "epochs", "global_batch_size", "micro_batch_size", "seed", "validate_every", "optimizer",
        "dynamic_batching", "deterministic", "on_data_change", "router_aux_loss"}},
      {"train.optimizer",
       {"lr", "betas", "eps", "weight_decay", "grad_clip", "schedule", "warmup_steps", "decay_steps",
        "min_lr", "cooldown_steps"}},
      {"train.dynamic_batching", {"enabled", "min_micro_batch_size", "max_micro_batch_size", "every"}},
      {"generate", {"prompts", "max_new_tokens", "temperature", "top_k", "top_p", "seed", "max_batch_size"}},
      {"collectives", {"max_size"}},
      {"communication",
       {"backend", "sync", "algorithm", "bucket_size", "max_chunk_size", "overlap", "timeout",
        "compression"}},
      {"communication.compression", {"type", "error_feedback", "bits", "ratio", "rank"}},
      {"memory", {"strategy", "gradient_checkpointing", "offload"}},
      {"hardware", {"gpu", "teraflops", "memory_bandwidth", "link_bandwidth", "network_bandwidth"}},
      {"fault_tolerance",
       {"max_restarts", "forgive_after", "fatal_exit_codes", "checkpoint_every", "keep_checkpoints",
        "snapshot_every", "progress_timeout", "grace_period", "warm_restart"}},
      {"monitoring", {"enabled", "interval", "trace_steps", "tensorboard"}},
  };
  return kSections;
}

bool contains(const std::vector<std::string>& keys, const std::string& key) {
  return std::ranges::find(keys, key) != keys.end();
}

std::string dotted(const std::string& section, const std::string& key) {
  return section.empty() ? key : section + "." + key;
}

std::string describe_place(const std::string& section, const std::string& key) {
  return fmt::format("'{}'{}", dotted(section, key), section.empty() ? " at the top level" : "");
}

// For one of our keys that is written in the wrong section. Empty for any other key.
std::string advice_for_misplaced_key(const std::string& section, const std::string& key,
                                     const std::vector<std::string>& known) {
  std::vector<std::string> places;
  for (const SectionKeys& other : all_sections()) {
    if (contains(other.keys, key)) places.push_back(describe_place(other.path, key));
  }
  if (places.empty()) return "";
  // It may just as well be a misspelling of a key that does belong here.
  if (const std::string nearest = nearest_word(key, known); !nearest.empty())
    places.push_back(describe_place(section, nearest));
  return fmt::format("did you mean {}?", join(places, " or "));
}

}  // namespace

Section job_section(const Field& field) {
  const auto section = std::ranges::find(all_sections(), field.key(), &SectionKeys::path);
  TL_ASSERT(section != all_sections().end());
  return job_section(field, section->keys);
}

Section job_section(const Field& field, std::vector<std::string> known) {
  if (field && field.node()->kind == YamlNode::Kind::kMap) {
    for (const YamlNode& child : field.node()->children) {
      if (contains(known, child.key)) continue;
      const std::string path = dotted(field.key(), child.key);
      std::string advice = advice_for_foreign_key(child.key);
      if (advice.empty()) advice = advice_for_misplaced_key(field.key(), child.key, known);
      if (advice.empty()) refuse_unknown_key(path, child.key, known);
      throw JobError(path, "unknown key '{}'; {}", path, advice);
    }
  }
  return {field, std::move(known)};
}

}  // namespace tlcoord
