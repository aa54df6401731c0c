#pragma once

#include <memory>

#include "common/data/input_files.h"
#include "common/data/samples.h"
#include "common/data/token_cache.h"

namespace tlcoord {

// The files under data.train or data.validation, as the prepare step admitted them.
class Corpus {
 public:
  using Files = google::protobuf::RepeatedPtrField<v1::InputFile>;

  // `key` is for messages.
  Corpus(const char* key, const Files& files, const TokenCache& cache)
      : key_(key), files_(files), cache_(cache) {}

  bool empty() const { return files_.empty(); }
  uint64_t checksum_of_ids() const;
  // The sequence length that would cut no example. Nothing for documents.
  std::optional<int64_t> longest_example() const;

  // In the files' order; null if there are none. `document_end` is for data.document_mask.
  // Refuses data that gives no sample, and tells of examples that are cut.
  std::unique_ptr<SampleSource> open(int sequence_length, std::optional<int32_t> document_end,
                                     const Notify& notify) const;

 private:
  std::vector<TokenFile> open_files() const;

  const char* key_;
  const Files& files_;
  const TokenCache& cache_;
};

}  // namespace tlcoord
