#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/base/notify.h"
#include "common/output/prepared_prompts.h"
#include "proto/forward.h"
#include "proto/plan.proto.h"

namespace tlcoord {

// The prompts of generate.prompts, in order. Memory use does not grow with the file.
class Prompts {
 public:
  // Checks every line: a prompt has at least one token, and fewer than the plan's sequence length.
  Prompts(const v1::Job& job, const PromptsFile& file, const v1::Plan& plan, const Notify& notify);
  ~Prompts();

  int64_t count() const;
  uint64_t fingerprint() const;  // of their tokens

  std::vector<int32_t> next();
  void skip(int64_t prompts);

  std::optional<int32_t> end_token() const;  // the tokenizer's
  // Nothing without a tokenizer that covers the model's vocabulary.
  std::optional<std::string> text_of(std::span<const int32_t> tokens) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tlcoord
