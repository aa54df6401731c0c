#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include <utility>
#include "proto/rank.proto.h"
#include "worker/core/spares.h"

namespace tlcoord {

// The engine's ranks that have left a failed attempt with their process, device memory and training state,
// and wait to run a rank of the next attempt.
//
// The coordinator counts their devices as free while their job waits. So they are killed as soon as another
// job starts here, and that job's ranks wait until they have exited.
class Survivors {
 public:
  // `start` is the rank's last.
  void add(v1::RankStart start);
  void exited(const SpareKey& key) { survivors_.erase(key); }
  // Dismisses the survivors of all other jobs.
  void keep_only(const std::set<std::string>& jobs);

  // Before any rank starts. `ranks_here` are those of all attempts on this node, started or not. Dismisses
  // the survivors that belong to none of them, and returns whether all dismissed ones have exited.
  bool make_way_for(const std::vector<v1::RankStart>& ranks_here);
  // Once `make_way_for` has said yes. Returns whether the rank runs in a survivor.
  bool use_for(const v1::RankStart& start) { return survivors_.erase(SpareKey::of(start)) > 0; }
  // The rank's attempt has ended before the rank began. It cannot have trained, so no state is outdated.
  void carry_over(const v1::RankStart& start);

  void decide(std::vector<SpareKey>& kill) { kill = std::exchange(to_kill_, {}); }
  bool holds_gpu(const std::string& selector) const;

 private:
  struct Survivor {
    v1::RankStart start;
    bool is_dismissed = false;
  };

  void dismiss(const SpareKey& key, Survivor& survivor);

  std::map<SpareKey, Survivor> survivors_;
  std::vector<SpareKey> to_kill_;
};

}  // namespace tlcoord
