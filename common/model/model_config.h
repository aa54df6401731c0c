#pragma once

#include <string>
#include <vector>

#include "common/base/dtype.h"
#include "common/base/files.h"
#include "proto/forward.h"
#include "proto/model.proto.h"

namespace tlcoord {

// What a Hugging Face config.json says.
struct ModelConfig {
  v1::Architecture architecture;
  std::string max_positions_key;  // what this config calls the longest sequence, for messages
  std::vector<std::string> notices;
};

// Refuses, with a JobError, a config whose arithmetic the engine lacks.
ModelConfig parse_model_config(const v1::ModelSource& model);

inline constexpr const char* kAdapterConfigName = "adapter_config.json";

// Refuses a model's folder that holds a PEFT adapter, since it is unclear whether that should be applied.
void refuse_adapter_as_model(const fs::path& folder);

// The text of a model folder's config.json.
std::string read_model_config(const fs::path& folder);

// The tokens that end a completion: those of the folder's generation_config.json, else of config.json.
std::vector<int32_t> stated_end_tokens(const v1::ModelSource& model);

// The keys that `model.config` may hold. A folder's config.json may hold others, which are carried along.
std::vector<std::string> model_config_keys(const v1::ModelSource& model);

// The config.json of an export: the original with what Transformers needs to load it.
std::string exported_model_config(const v1::ModelSource& model, DType dtype);

// "float32", "bfloat16" or "float16".
const char* torch_name_of(DType dtype);
// The type of the matrices in the model's files. Until those have been read, it is the one that config.json
// states.
DType stored_dtype_of(const v1::ModelSource& model);
// What the text of a config.json states, or fp32.
DType dtype_in_config(const std::string& config_json);
// Text that is no JSON object, or states that type already, is returned as it is.
std::string with_dtype_in_config(const std::string& config_json, DType dtype);

// Whether config.json is that of a multimodal model, of which the engine has only the language model.
bool is_multimodal(const v1::ModelSource& model);

// The settings in which two configs differ, as "n_layer 4, not 6". Empty if they describe the same
// arithmetic.
std::vector<std::string> architecture_differences(const v1::ModelSource& saved, const v1::ModelSource& given);

// The family's name as people write it, such as "GPT-2".
std::string title_of(const v1::Architecture& model);

}  // namespace tlcoord
