#pragma once

#include "common/base/text.h"
#include "tests/support/programs.h"

namespace tlcoord::test {

// The Hugging Face Hub on loopback, for the real huggingface_hub to talk to. See stand_in_hub.py.
class StandInHub : public Scratch {
 public:
  StandInHub() : server_("/usr/bin/env", {"python3", source_path("tests/support/stand_in_hub.py"), path()}) {
    eventually("the Hub's address", [&] { return server_.out().ends_with('\n'); });
  }

  // Commits a copy of `folder` to the model's main branch. Returns the commit's own folder.
  fs::path publish(const std::string& name, const fs::path& folder) {
    const std::string commit = fmt::format("{:040x}", 0xABC000 + ++commits_);
    write(name + "/main", commit);
    return copy(folder, name + "/" + commit);
  }

  // Of a machine that has its cache in `home`, and no token.
  Environment environment(const fs::path& home) const {
    return {{"HF_ENDPOINT", split(server_.out(), '\n')[0]},
            {"HF_HOME", home},
            {"HF_HUB_CACHE", home / "hub"},
            {"HF_HUB_OFFLINE", "0"},
            {"HF_HUB_DISABLE_TELEMETRY", "1"},
            {"HF_TOKEN", ""},
            {"no_proxy", "127.0.0.1"}};
  }

  // Those since the last call, as lines such as "GET /owner/name/resolve/main/config.json".
  std::string take_requests() {
    const std::string all = server_.out();
    return all.substr(std::exchange(taken_, all.size()));
  }

 private:
  Process server_;
  int commits_ = 0;
  size_t taken_ = 0;
};

}  // namespace tlcoord::test
