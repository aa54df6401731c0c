#pragma once

#include "common/model/model_config.h"
#include "proto/forward.h"

// What a job's `lora`, `model.adapter` and `export` keys make of its model.
namespace tlcoord {

// Whether the model has LoRA adapters, and so frozen weights.
bool uses_lora(const v1::Job& job);

// The model's config with the job's adapters and auxiliary loss. Until model.adapter has been read, it counts
// as `lora: true`.
ModelConfig model_config_of(const v1::Job& job);

// Of the exported model. An adapter is always fp32.
DType export_dtype(const v1::Job& job);
// Whether a finished run writes model/.
bool exports_model(const v1::Job& job);

// Refuses, with a JobError, values of those keys that cannot work.
void check_lora_keys(const v1::Job& job);
void add_lora_notices(const v1::Job& job, std::vector<std::string>& notices);

}  // namespace tlcoord
