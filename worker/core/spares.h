#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "proto/control.proto.h"
#include "proto/rank.proto.h"

namespace tlcoord {

// A spare outlives the attempt that asked for it, and the next attempt may number its ranks differently.
struct SpareKey {
  std::string job;
  int local_rank = 0;

  static SpareKey of(const v1::RankStart& start) { return {start.attempt().job(), start.local_rank()}; }
  auto operator<=>(const SpareKey&) const = default;
};

// Whether a process that was started for one could run the other. CUDA reads CUDA_VISIBLE_DEVICES only once.
bool has_same_place(const v1::RankStart& one, const v1::RankStart& other);

// The spares for warm restarts. A spare waits to run a rank's next attempt. For a user's program it is a
// keeper with a Python interpreter that has done its imports. For the engine it is a tlrank that has loaded
// its libraries, and may have a context on its GPU.
class Spares {
 public:
  explicit Spares(int64_t limit_bytes) : limit_bytes_(limit_bytes) {}

  // `start` is what the rank's next start is expected to be.
  void ask_for(v1::RankStart start);
  // Dismisses the spares of all other jobs.
  void keep_only(const std::set<std::string>& jobs);
  // Dismisses the spares with a context on a GPU, unless they are for one of these ranks.
  void free_gpus_except_for(const std::vector<v1::RankStart>& ranks);
  // The rank is about to start. It gets its spare if that has the right GPUs and folder.
  void use_for(const v1::RankStart& start);

  void set_ready(const SpareKey& key, bool is_ready);
  void exited(const SpareKey& key) { spares_.erase(key); }
  // Returns false if the spare is dismissed, because all of them together pass the limit.
  bool saw_memory(const SpareKey& key, int64_t bytes);

  void decide(std::vector<v1::RankStart>& start, std::vector<SpareKey>& dismiss);
  std::optional<v1::SpareStatus> status_of(const SpareKey& key) const;
  int64_t limit_bytes() const { return limit_bytes_; }

 private:
  struct Spare {
    v1::RankStart start;
    bool is_started = false;
    v1::SpareStatus status;
  };

  void dismiss_if(const std::function<bool(const v1::RankStart&)>& condition);

  int64_t limit_bytes_;
  std::map<SpareKey, Spare> spares_;
  std::vector<SpareKey> dismissed_;
};

}  // namespace tlcoord
