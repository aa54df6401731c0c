#pragma once

#include <string>
#include <vector>

#include "common/spec/job_file.h"
#include "tests/support/scratch.h"

namespace tlcoord::test {

inline constexpr std::string_view kSmallJob = R"(model:
  config: {vocab_size: 257, n_positions: 16, n_embd: 16, n_layer: 5, n_head: 4}
data:
  train: text.txt
train:
  steps: 10
  global_batch_size: 10
)";

// kSmallJob with `--set` overrides. Its files do not exist.
inline v1::Job small_job(const std::vector<std::string>& overrides = {}) {
  const Scratch scratch;
  return load_job_file(scratch.write("job.yaml", kSmallJob), overrides).job;
}

inline v1::Job command_job(const std::vector<std::string>& overrides = {}) {
  const Scratch scratch;
  return load_job_file(scratch.write("job.yaml", "command: [program]\n"), overrides).job;
}

}  // namespace tlcoord::test
