#pragma once

#include <cerrno>
#include <map>
#include <string>
#include <vector>

#include "common/base/files.h"
#include "common/base/json.h"
#include "common/model/axis.h"

namespace tlcoord {

// A checkpoint that fails its checks. An older one may still be whole.
class DamagedCheckpoint : public InputError {
 public:
  using InputError::InputError;
};

// Runs `parse`, and reports a file that is missing or malformed as damage. A file that only cannot be
// read just now, or by this user, is not damaged: going back to an older checkpoint would lose work.
template <typename Parse>
auto parse_checkpoint_part(Parse parse) {
  try {
    return parse();
  } catch (const FileError& error) {
    if (error.code() != ENOENT) throw;
    throw DamagedCheckpoint("{}", error.what());
  } catch (const InputError& error) {
    throw DamagedCheckpoint("{}", error.what());
  }
}

// What must be equal for a job to continue a checkpoint, besides the architecture.
struct RunIdentity {
  std::string initial_weights;  // a fingerprint; empty for random ones
  std::string data;             // a fingerprint of the training tokens
  int64_t seed = 0;
  bool shuffle = false;
  int sequence_length = 0;
  int global_batch_size = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RunIdentity, initial_weights, data, seed, shuffle, sequence_length,
                                   global_batch_size)

// What else shaped a run's steps, by job key. Empty in a checkpoint that predates them.
using RunSettings = std::map<std::string, std::string>;

// What it takes to tell, after a restart too, whether the loss has blown up.
struct LossTrend {
  int64_t level_millionths = 0;  // the usual loss; 0: not known yet
  int64_t spike_step = 0;        // the first of the latest steps whose loss was far above that; 0: none
};

// What the run had come to at a checkpoint's step. 0 stands for not known.
struct Milestone {
  int64_t tokens = 0;                      // trained on so far
  int64_t validation_loss_billionths = 0;  // if this step was validated
};

// manifest.json; docs/checkpoints.md describes the format.
struct Manifest {
  struct Entry {
    std::string name;
    int64_t bytes = 0;
    std::string checksum;  // of a shard's header, which holds its tensors' checksums; else of the file
  };

  int64_t step = 0;
  int64_t generation = 0;
  RunIdentity identity;
  RunSettings settings;
  LossTrend loss_trend;
  Milestone milestone;
  ByAxis<int> mesh;  // its sizes
  int micro_batch_size = 0;
  std::string precision = "fp32";  // that the steps ran in; the tensors are always fp32
  std::string residuals;           // the fingerprint of the compression state, if the shards have any
  std::vector<Entry> shards;
  std::vector<Entry> model_files;  // config.json and the tokenizer's files
};

std::string to_text(const Manifest& manifest);
// Both throw DamagedCheckpoint, or a plain InputError for a version from a later release.
Manifest parse_manifest(std::string_view text, const std::string& path);
Manifest read_manifest(const fs::path& checkpoint);

void write_manifest(const fs::path& checkpoint, const Manifest& manifest);

}  // namespace tlcoord
