#pragma once

#include <poll.h>

#include <vector>

#include "common/base/process.h"
#include "proto/control.pb.h"

namespace tlcoord {

// A running tlrank, and the socket to it. Nothing here blocks: a frozen rank must not stop the heartbeats.
class RankProcess {
 public:
  RankProcess(const fs::path& program, const v1::RankStart& start, File log);

  pid_t pid() const { return pid_; }
  void signal(int number) const;

  pollfd interest() const;
  void send(const v1::ToRank& message);
  // Moves what it can in both directions, and returns the messages that have arrived.
  std::vector<v1::FromRank> pump();

  v1::RankExit describe(const ChildExit& exit) const;

 private:
  void flush();

  File log_;
  Descriptor socket_;
  pid_t pid_ = 0;
  std::string unsent_;
  std::string received_;
};

}  // namespace tlcoord
