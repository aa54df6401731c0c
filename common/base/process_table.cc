#include "common/base/process_table.h"

#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <map>

#include "common/base/files.h"
#include "common/base/text.h"
#include "common/base/units.h"

namespace tlcoord {
namespace {

std::vector<pid_t> all_processes() {
  std::vector<pid_t> pids;
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc")) {
    if (const auto pid = parse_integer(entry.path().filename().native()))
      pids.push_back(static_cast<pid_t>(*pid));
  }
  return pids;
}

// A process may end while it is read, which only cuts the list short.
std::vector<std::string> fields_of(pid_t pid, const char* file, char separator) {
  std::ifstream stream(fmt::format("/proc/{}/{}", pid, file));
  std::vector<std::string> fields;
  for (std::string field; std::getline(stream, field, separator);) fields.push_back(field);
  return fields;
}

std::optional<pid_t> only_child(pid_t pid) {
  const std::vector<std::string> children = fields_of(pid, fmt::format("task/{}/children", pid).c_str(), ' ');
  return children.size() == 1 ? std::optional(std::stoi(children[0])) : std::nullopt;
}

bool is_in_state(pid_t pid, std::string_view state) {
  const std::vector<std::string> stat = fields_of(pid, "stat", ')');
  return !stat.empty() && stat.back().starts_with(state);
}

// The process and its descendants, without reading the whole of /proc.
std::vector<pid_t> family_of(pid_t pid) {
  std::vector<pid_t> family = {pid};
  for (size_t index = 0; index < family.size(); ++index) {
    std::error_code gone;
    for (fs::directory_iterator at(fmt::format("/proc/{}/task", family[index]), gone), end;
         !gone && at != end; at.increment(gone)) {
      for (const std::string& child : fields_of(
               family[index], fmt::format("task/{}/children", at->path().filename().string()).c_str(), ' '))
        family.push_back(std::stoi(child));
    }
  }
  return family;
}

// Adds up two kinds of lines such as "RssAnon: 12 kB".
int64_t total_bytes(const std::vector<pid_t>& pids, const char* file, std::string_view first,
                    std::string_view second) {
  int64_t bytes = 0;
  for (const pid_t pid : pids) {
    for (const std::string& line : fields_of(pid, file, '\n')) {
      if (line.starts_with(first) || line.starts_with(second))
        bytes += 1024 * std::stoll(line.substr(line.find(':') + 1));
    }
  }
  return bytes;
}

// By parent.
std::multimap<pid_t, pid_t> family_tree() {
  std::multimap<pid_t, pid_t> tree;
  for (const pid_t pid : all_processes()) {
    for (const std::string& line : fields_of(pid, "status", '\n')) {
      if (line.starts_with("PPid:")) tree.emplace(std::stoi(line.substr(5)), pid);
    }
  }
  return tree;
}

}  // namespace

void adopt_orphans() { prctl(PR_SET_CHILD_SUBREAPER, 1); }

std::vector<pid_t> own_children() {
  std::vector<pid_t> pids;
  for (const auto& [parent, pid] : family_tree()) {
    if (parent == getpid()) pids.push_back(pid);
  }
  return pids;
}

std::vector<Descendant> descendants() {
  std::multimap<pid_t, pid_t> tree = family_tree();
  std::vector<Descendant> all = {{getpid()}};
  for (size_t i = 0; i < all.size(); ++i) {
    while (const auto child = tree.extract(all[i].pid)) all.push_back({child.mapped(), child.key()});
  }
  all.erase(all.begin());
  return all;
}

std::vector<Descendant> descendants_in_session() {
  std::vector<Descendant> all = descendants();
  std::erase_if(all, [](const Descendant& each) { return getsid(each.pid) != getsid(0); });
  return all;
}

std::vector<std::string> command_line_of(pid_t pid) { return fields_of(pid, "cmdline", '\0'); }

bool catches_signal(pid_t pid, int signal) {
  for (const std::string& line : fields_of(pid, "status", '\n')) {
    if (line.starts_with("SigCgt:"))
      return ((std::stoull(line.substr(7), nullptr, 16) >> (signal - 1)) & 1) != 0;
  }
  return false;
}

bool is_asleep(pid_t pid) { return is_in_state(pid, " S"); }

bool is_suspended(pid_t pid) {
  if (is_in_state(pid, " T")) return true;
  const std::optional<pid_t> child = only_child(pid);
  return child && is_suspended(*child);
}

int64_t resident_bytes(pid_t pid) {
  const std::vector<std::string> pages = fields_of(pid, "statm", ' ');
  const std::optional<pid_t> child = only_child(pid);
  return (pages.size() > 1 ? parse_integer(pages[1]).value_or(0) : 0) * sysconf(_SC_PAGESIZE) +
         (child ? resident_bytes(*child) : 0);
}

int64_t memory_use(pid_t pid, int64_t exact_above) {
  const std::vector<pid_t> family = family_of(pid);
  const int64_t at_most = total_bytes(family, "status", "RssAnon:", "RssShmem:");
  return at_most <= exact_above ? at_most : total_bytes(family, "smaps_rollup", "Pss_Anon:", "Pss_Shmem:");
}

int kill_processes_marked(const std::string& entry) {
  int count = 0;
  for (const pid_t pid : all_processes()) {
    // Opened before we look, so that the signal cannot reach a later holder of the id.
    const Descriptor process(open(fmt::format("/proc/{}", pid).c_str(), O_DIRECTORY | O_CLOEXEC));
    const std::vector<std::string> entries = fields_of(pid, "environ", '\0');
    if (pid == getpid() || std::find(entries.begin(), entries.end(), entry) == entries.end()) continue;
    const bool is_sent = syscall(SYS_pidfd_send_signal, process.get(), SIGKILL, nullptr, 0) == 0;
    count += is_sent || (errno == ENOSYS && kill(pid, SIGKILL) == 0) ? 1 : 0;
  }
  return count;
}

}  // namespace tlcoord
