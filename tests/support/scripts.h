#pragma once

#include "common/base/text.h"
#include "tests/support/catch.h"
#include "tests/support/programs.h"

namespace tlcoord::test {

// In a script: waits for ever, in short naps, so that the shell runs its traps soon.
inline const std::string kIdle = "while :; do sleep 0.02; done";

// A command job that runs a shell script in a folder of its own.
class ScriptJob : public JobFolder {
 public:
  explicit ScriptJob(const std::string& script, int ranks = 1) {
    write("job.json", Json{{"command", {"sh", "-c", script}}, {"resources", {{"world_size", ranks}}}}.dump());
  }

  // Waits for the script to write a line there.
  std::string line_in(const std::string& name) const {
    eventually(name, [&] { return path_exists(path() / name) && contents(path() / name).ends_with('\n'); });
    return std::string(trim(contents(path() / name)));
  }
  pid_t pid_in(const std::string& name) const { return std::stoi(line_in(name)); }
};

inline const std::string kPython = "/usr/bin/python3";

// A job that runs train.py, with packages of its own installed in site-packages/.
class PythonJob : public ScriptJob {
 public:
  explicit PythonJob(const std::string& script, int ranks = 1) : ScriptJob("") {
    make_folders(path() / "site-packages");
    write("train.py", script);
    write("job.json",
          Json{{"command", {kPython, "train.py", "an argument"}},
               {"output", "out"},
               {"resources", {{"world_size", ranks}}},
               {"env", {{"PYTHONPATH", path() / "site-packages"}, {"PYTHONDONTWRITEBYTECODE", "1"}}}}
              .dump());
  }
};

inline std::string text_of(const Json& value) { return value.get<std::string>(); }

}  // namespace tlcoord::test
