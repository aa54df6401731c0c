#include "common/spec/job_model.h"

#include <algorithm>

#include "common/model/lora.h"
#include "common/spec/output_names.h"
#include "common/spec/range_check.h"
#include "common/spec/task.h"
#include "proto/job.proto.h"
#include "proto/job/export.proto.h"
#include "proto/job/lora.proto.h"
#include "proto/job/model.proto.h"
#include "proto/job/train.proto.h"

namespace tlcoord {
namespace {

bool has_random_base(const v1::Job& job) { return job.model().path().empty() && job.model().name().empty(); }

void check_adapter(const v1::Job& job) {
  const std::string& adapter = job.model().adapter();
  check_path("model.adapter", adapter);
  if (has_random_base(job)) {
    throw JobError(
        "model.adapter",
        "model.adapter needs the weights that it adapts; give model.name or model.path, not model.config");
  }
  if (task_of(job).trains && fs::path(job.output()) / kAdapterName == fs::path(adapter))
    throw JobError("output", "the export would overwrite model.adapter, {}; choose another output", adapter);
}

}  // namespace

bool uses_lora(const v1::Job& job) { return job.has_lora() || !job.model().adapter().empty(); }

ModelConfig model_config_of(const v1::Job& job) {
  ModelConfig config = parse_model_config(job.model());
  if (task_of(job).trains && job.train().has_router_aux_loss()) {
    if (!config.architecture.has_experts())
      throw JobError(
          "train.router_aux_loss",
          "train.router_aux_loss is for a mixture of experts, and this model has no router; remove it");
    config.architecture.mutable_experts()->set_aux_loss_coefficient(job.train().router_aux_loss());
  }
  if (!uses_lora(job)) return config;
  v1::Lora lora = job.lora();
  if (lora.rank() == 0) lora.set_rank(kDefaultLoraRank);
  config.architecture = with_adapters(std::move(config.architecture), lora, stored_dtype_of(job.model()));
  return config;
}

DType export_dtype(const v1::Job& job) {
  switch (job.export_options().dtype()) {
    case v1::EXPORT_DTYPE_FP32: return DType::kFloat32;
    case v1::EXPORT_DTYPE_BF16: return DType::kBFloat16;
    case v1::EXPORT_DTYPE_FP16: return DType::kFloat16;
    default: return stored_dtype_of(job.model());
  }
}

bool exports_model(const v1::Job& job) { return !job.export_options().skips_merge(); }

void check_lora_keys(const v1::Job& job) {
  const bool has_adapter = !job.model().adapter().empty();
  if (has_adapter) check_adapter(job);
  if (job.has_lora()) {
    const double alpha = job.lora().alpha();
    check_range("lora.rank", job.lora().rank(), has_adapter ? 0 : 1, kMaxLoraRank);
    check_number("lora.alpha", alpha, (alpha > 0 || (has_adapter && alpha == 0)) && alpha <= 1e6,
                 "above 0 and at most 1e6");
  }
  if (exports_model(job)) return;
  if (!uses_lora(job))
    throw JobError("export.merge",
                   "'export.merge: false' applies only to LoRA; add 'lora: true', or remove it");
  if (has_random_base(job)) {
    throw JobError(
        "export.merge",
        "an adapter of random weights is of no use without them; remove 'export.merge: false', or give "
        "model.name or model.path");
  }
}

void add_lora_notices(const v1::Job& job, std::vector<std::string>& notices) {
  if (job.has_lora() && has_random_base(job))
    notices.emplace_back(
        "with model.config, the weights that LoRA freezes are random; give model.name or model.path to adapt "
        "a pretrained model");

  if (std::ranges::count(job.lora().targets(), "all-linear") > 0 &&
      parse_model_config(job.model()).architecture.has_experts())
    notices.emplace_back(
        "in a mixture of experts only attention gets adapters, although PEFT's all-linear also adapts the "
        "experts");
  if (!exports_model(job) && job.export_options().dtype() != v1::EXPORT_DTYPE_AUTO)
    notices.emplace_back(
        "export.dtype applies to the merged model, which this job does not write; an adapter is always fp32");
}

}  // namespace tlcoord
