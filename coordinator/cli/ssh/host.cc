#include "coordinator/cli/ssh/host.h"

#include <unistd.h>
#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>

#include "common/base/host.h"
#include "common/base/plain_characters.h"
#include "common/base/text.h"

namespace tlcoord {
namespace {

constexpr int kSshFailed = 255;
constexpr size_t kMostAtOnce = 8;  // sshd, which may be a jump host, starts to refuse at 10 logins under way
// A shell's start-up files may print before it.
constexpr std::string_view kStartOfOutput = "-- tlcoord --\n";

}  // namespace

Host::Host(std::string destination, HostOptions options)
    : destination_(std::move(destination)),
      node_name_(destination_.substr(destination_.rfind('@') + 1)),
      options_(std::move(options)) {
  if (node_name_.empty() || destination_.starts_with('-') || node_name_.starts_with('.') ||
      one_line(destination_) != destination_ || !is_alphanumeric_or(node_name_, "-_.")) {
    throw InputError(
        "'{}' is no host; give [USER@]HOST, and put a port or an IPv6 address under a Host name in "
        "~/.ssh/config",
        one_line(destination_));
  }
}

std::string Host::real_name() const {
  for (const std::string& line : split(run_program({"ssh", "-G", "--", destination_}).output, '\n')) {
    if (line.starts_with("hostname ")) return line.substr(line.find(' ') + 1);
  }
  return node_name_;
}

// BatchMode, since several run at once and none has the terminal.
ProgramResult Host::run(const std::string& command, const File& input) const {
  lseek(input.fd(), 0, SEEK_SET);
  ProgramResult result = run_program(
      {"ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=20", "--", destination_, command},
      input.fd());
  if (result.status == kSshFailed) {
    throw Error("{0}: cannot log in ({1}); make sure that 'ssh {0} true' works without a prompt",
                destination_, split(trim(result.errors), '\n').back());
  }
  return result;
}

std::string Host::output_of(const ProgramResult& result) const {
  if (result.status != 0) throw Error("{}: {}", destination_, trim(result.errors));
  return result.output;
}

// The arguments travel with the script, so no other user of the host sees a token among a command's
// arguments.
ProgramResult Host::try_to_manage(const std::string& action,
                                  const std::vector<std::string>& arguments) const {
  std::string script = fmt::format("printf %s {}\nset -- {} {} {}", shell_word(kStartOfOutput), action,
                                   shell_word(options_.dir), node_name_);
  for (const std::string& argument : arguments) script += " " + shell_word(argument);
  File input = File::in_memory("the script for a host");
  input.write(script + "\n" + read_file(python_folder().parent_path() / "manage-node", 1 << 20));
  // sudo would drop the variable.
  ProgramResult result =
      run(options_.uses_sudo ? R"(sudo -n env "SSH_CONNECTION=$SSH_CONNECTION" sh -s)" : "sh -s", input);
  if (const size_t start = result.output.find(kStartOfOutput); start != std::string::npos)
    result.output.erase(0, start + kStartOfOutput.size());
  return result;
}

std::string Host::manage(const std::string& action, const std::vector<std::string>& arguments) const {
  return output_of(try_to_manage(action, arguments));
}

void Host::probe(const std::string& release) {
  for (const std::string& line : split(manage("probe", {release}), '\n')) add_entry(line, facts_);
}

void Host::unpack(const fs::path& tarball, const std::string& folder) const {
  const std::string script = R"(rm -rf "$0" && mkdir -p "$0" && tar --no-same-owner -xzf - -C "$0")";
  output_of(run(fmt::format("{}sh -c {} {}", options_.uses_sudo ? "sudo -n " : "", shell_word(script),
                            shell_word(folder)),
                File::open_to_read(tarball)));
}

std::map<std::string, std::string> try_on_each(std::vector<Host>& hosts,
                                               const std::function<void(Host&)>& work) {
  std::map<std::string, std::string> errors;
  std::mutex mutex;
  std::atomic<size_t> next = 0;
  const auto take_turns = [&] {
    for (size_t index = next++; index < hosts.size(); index = next++) {
      try {
        work(hosts[index]);
      } catch (const std::exception& error) {
        const std::lock_guard lock(mutex);
        errors[hosts[index].destination()] = error.what();
      }
    }
  };
  std::vector<std::jthread> threads;
  while (threads.size() < std::min(hosts.size(), kMostAtOnce)) threads.emplace_back(take_turns);
  threads.clear();
  return errors;
}

void on_each(std::vector<Host>& hosts, const std::function<void(Host&)>& work) {
  std::vector<std::string> errors;
  for (const auto& [destination, error] : try_on_each(hosts, work)) errors.push_back(error);
  if (!errors.empty()) throw Error("{}", join(errors, "\n"));
}

}  // namespace tlcoord
