#pragma once

#include <cstring>
#include <map>
#include <vector>

#include "proto/tensorboard.proto.h"
#include "tests/support/catch.h"
#include "tests/support/scratch.h"

namespace tlcoord::test {

using Curve = std::vector<std::pair<int64_t, float>>;

// By tag, and exactly as tlcoord's files have them: a reader that ignores restarts gets the same.
inline std::map<std::string, Curve> curves_in(const fs::path& output) {
  std::map<std::string, Curve> curves;
  for (const std::string& name : list_folder(output / "tensorboard")) {
    const std::string bytes = name.ends_with(".tlcoord") ? contents(output / "tensorboard" / name) : "";
    for (size_t at = 0, length = 0; at < bytes.size(); at += length + 16) {
      std::memcpy(&length, bytes.substr(at, 8).data(), 8);
      v1::TensorBoardEvent event;
      REQUIRE(event.ParseFromString(bytes.substr(at + 12, length)));
      for (const auto& scalar : event.summary().scalars())
        curves[scalar.tag()].emplace_back(event.step(), scalar.value());
    }
  }
  return curves;
}

}  // namespace tlcoord::test
