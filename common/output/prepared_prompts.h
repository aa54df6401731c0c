#pragma once

// Ranks never start Python for generate.prompts. So if the file has chats, or is compressed or a table, the
// prepare step leaves a JSONL copy in the output folder, in which each chat is a row of `tokens`.

#include <optional>

#include "common/base/notify.h"
#include "common/data/data_files.h"
#include "proto/errand.proto.h"
#include "proto/forward.h"

namespace tlcoord {

struct PromptsFile {
  DataFile stated;                     // which errors name
  DataFile read;                       // the same, or the copy, whose rows are on the same lines
  std::optional<int32_t> end_of_turn;  // if there are chats
};

// `job` comes from with_model_from. Completes `result`.
void prepare_prompts(const v1::Job& job, v1::Preparation& result, const Notify& notify,
                     const Notify& on_progress);

PromptsFile find_prompts(const v1::Job& job, const v1::Preparation& preparation);

}  // namespace tlcoord
