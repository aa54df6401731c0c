#pragma once

#include "common/tokenizer/tokenizer_file.h"
#include "common/weights/checkpoint.h"
#include "proto/job.proto.h"

namespace tlcoord {

// All that goes beside the weights, so that an export behaves in other tools as its source did: the config,
// the tokenizer in each of its forms, chat templates and licences. `teacher` is the tokenizer whose end token
// the training data has, if any; the export then lists that among the tokens that end a completion, and
// so it does the token that ends an answer in the training data's chats.
ModelFiles collect_model_files(const v1::Job& job, const TokenizerFile* teacher,
                               std::optional<int32_t> end_of_turn = {});

// The tokenizer's files that affect how text and chats are encoded. Empty if the job has no tokenizer.
TokenizerTexts tokenizer_files_of(const v1::Job& job);

}  // namespace tlcoord
