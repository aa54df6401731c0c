#pragma once

#include <map>
#include "coordinator/cli/client.h"

namespace tlcoord {

// Sends the workdirs of jobs that have `upload` to the coordinator.
class Uploader {
 public:
  // The outputs of `jobs` are left out of every upload, even where git would track them.
  Uploader(Client& client, const std::vector<const v1::Job*>& jobs);

  // Gives the job its archive's digest. Jobs with one workdir share an archive. Does nothing without
  // `upload`.
  void upload(v1::Job& job);

 private:
  Client& client_;
  std::vector<fs::path> outputs_;
  std::map<std::string, std::string> digests_;  // by workdir
};

// For a job that runs on this machine: removes, with a notice, the keys that only a cluster can honour.
void leave_out_cluster_keys(v1::Job& job);

}  // namespace tlcoord
