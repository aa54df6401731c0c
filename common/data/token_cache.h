#pragma once

#include "common/base/notify.h"
#include "common/data/data_files.h"
#include "common/data/token_file.h"
#include "proto/errand.proto.h"

namespace tlcoord {

struct ChatSetup;
struct TokenizerFile;

// A job's cache folder. For each data file it has an index of block checksums, by which the job knows its
// data for life, and for a text also its tokens.
class TokenCache {
 public:
  TokenCache(fs::path folder, int vocabulary) : folder_(std::move(folder)), vocabulary_(vocabulary) {}

  // Reads the whole file and checks its ids, unless it is unchanged since the last time. `tokenizer` is null
  // for `bytes`. `on_progress` is told what is going on, again and again.
  v1::InputFile admit(const DataFile& file, const TokenizerFile* tokenizer, const Notify& on_progress,
                      const ChatSetup* chat = nullptr) const;
  // False once the cache has been deleted, or another job has admitted a changed file.
  bool has(const v1::InputFile& input) const;

  TokenFile open(const v1::InputFile& input) const;
  // Of all of its ids, whatever their format.
  uint64_t checksum_of_ids(const v1::InputFile& input) const;
  TokenLayout layout(const v1::InputFile& input) const;

 private:
  fs::path folder_;
  int vocabulary_;
  std::shared_ptr<BlockCache> blocks_ = std::make_shared<BlockCache>();
};

}  // namespace tlcoord
