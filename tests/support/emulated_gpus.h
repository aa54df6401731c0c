#pragma once

#include "common/base/host.h"
#include "tests/support/programs.h"

// Runs the real programs on the emulated GPUs of tests/emulation.
namespace tlcoord::test {

inline fs::path emulation_folder() {
  return sibling_program("tlrank").parent_path().parent_path() / "emulation";
}

// `gpus` has each one's compute capability.
inline Environment machine(const std::string& gpus, const std::string& visible = "0,1,2,3,4,5,6,7") {
  return {
      {"LD_LIBRARY_PATH", emulation_folder()}, {"TL_EMULATED_GPUS", gpus}, {"CUDA_VISIBLE_DEVICES", visible}};
}

inline Environment with(Environment environment, const std::string& name, const std::string& value) {
  environment[name] = value;
  return environment;
}

inline Words emulated(Words overrides) {
  overrides.emplace_back("env={LD_PRELOAD: libasan.so, ASAN_OPTIONS: detect_stack_use_after_return=0}");
  return overrides;
}

inline std::string devices_of(const Json& status) {
  std::string devices;
  for (const Json& rank : status["ranks"])
    devices += fmt::format("{} {};", rank["node"].get<std::string>(), rank["device"].get<std::string>());
  return devices;
}

}  // namespace tlcoord::test
