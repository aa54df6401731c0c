#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "common/base/files.h"
#include "common/base/process.h"

namespace tlcoord {

// How `up` has set up every host of a cluster.
struct HostOptions {
  std::string dir;  // empty: deploy/manage-node chooses
  bool uses_sudo = false;
};

// A machine that the user's own `ssh` reaches. Every error names it.
class Host {
 public:
  // Throws an InputError for a destination that could not be a host's.
  Host(std::string destination, HostOptions options);

  const std::string& destination() const { return destination_; }
  const std::string& node_name() const { return node_name_; }
  // What ssh connects to, after its config.
  std::string real_name() const;

  // Runs an action of deploy/manage-node, and returns its output.
  std::string manage(const std::string& action, const std::vector<std::string>& arguments = {}) const;
  ProgramResult try_to_manage(const std::string& action, const std::vector<std::string>& arguments) const;
  // Fills `fact`.
  void probe(const std::string& release);
  // What the probe has found under that name, or "".
  std::string fact(const std::string& name) const { return facts_.contains(name) ? facts_.at(name) : ""; }
  void unpack(const fs::path& tarball, const std::string& folder) const;

 private:
  ProgramResult run(const std::string& command, const File& input) const;
  std::string output_of(const ProgramResult& result) const;

  std::string destination_;
  std::string node_name_;
  HostOptions options_;
  std::map<std::string, std::string> facts_;
};

// Works on several hosts at a time, and goes on past a failure. Returns the errors, by destination.
std::map<std::string, std::string> try_on_each(std::vector<Host>& hosts,
                                               const std::function<void(Host&)>& work);
// The same, but then throws an Error with all of them.
void on_each(std::vector<Host>& hosts, const std::function<void(Host&)>& work);

}  // namespace tlcoord
