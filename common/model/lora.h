#pragma once

#include <string>
#include <vector>

#include "common/base/dtype.h"
#include "proto/forward.h"
#include "proto/model.proto.h"

// From a job's `lora` section, which names modules as PEFT does, to the adapters of an Architecture.
namespace tlcoord {

inline constexpr int kDefaultLoraRank = 16;
inline constexpr int kMaxLoraRank = 4096;

// `base_dtype` is that of the model's files. Refuses, with a JobError, a target that is none of its linear
// layers.
v1::Architecture with_adapters(v1::Architecture model, const v1::Lora& lora, DType base_dtype);

// The shortest names that make PEFT adapt exactly the modules that `model` adapts, in the order of the
// forward pass.
std::vector<std::string> adapted_module_names(const v1::Architecture& model);

// PEFT's rule: a target is a module's whole path, or the end of it after a dot.
bool is_target_of(const std::string& target, const std::string& module_path);

}  // namespace tlcoord
