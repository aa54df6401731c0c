#pragma once

#include "common/model/blocks/embedding.h"
#include "common/model/blocks/norm.h"

namespace tlcoord {

// The final norm and the projection to logits. It works through a micro-batch some rows at a time, since all
// of a large vocabulary's logits would take more memory than the rest of the activations.
struct LmHeadSpec {
  struct Buffers {
    Buffer last_hidden;      // [sequences, hidden], when decoding
    Buffer normed;           // [tokens, hidden]
    Buffer norm_stats;       // [tokens, 2]
    Buffer logits;           // [rows at a time, this rank's padded vocabulary shard]
    Buffer soft_cap_slopes;  // as the logits
    Buffer logit_stats;      // [tp × rows at a time, 3]
    Buffer d_normed;         // and before that, the rows of `normed` that count
  };

  NormSpec norm;
  VocabularyTableSpec table;
  std::optional<double> soft_cap;

  void add_parameters(ParameterSpecs& parameters) const;
  Buffers buffers(ActivationArena& arena) const;
  BlockCost cost(int64_t sequence_length) const;
  std::optional<std::string> tp_problem(int tp) const;
};

}  // namespace tlcoord
