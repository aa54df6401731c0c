#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <vector>

// Finding processes through /proc.
namespace tlcoord {

// Makes orphaned descendants this process's children, whatever sessions they have begun.
void adopt_orphans();

// Until this process collects a child, its id cannot pass to another process.
std::vector<pid_t> own_children();

struct Descendant {
  pid_t pid = 0;
  pid_t parent = 0;
};

// Parents come before their children.
std::vector<Descendant> descendants();
// Those that have not begun a session of their own, as daemons do.
std::vector<Descendant> descendants_in_session();

std::vector<std::string> command_line_of(pid_t pid);
bool catches_signal(pid_t pid, int signal);
bool is_asleep(pid_t pid);

// Whether a signal such as SIGSTOP holds the process, or one that it only wraps: its one child, and so on
// down.
bool is_suspended(pid_t pid);

// The memory that the process holds, with those that it only wraps.
int64_t resident_bytes(pid_t pid);

// The memory that the process and its descendants use, without mapped files, which the kernel can take back.
// Counting pages that they share only once is slow, and needs the right to trace them, so it is done only
// above `exact_above`.
int64_t memory_use(pid_t pid, int64_t exact_above = INT64_MAX);

// Kills the processes that were started with this entry in their environment, and returns how many there
// were.
int kill_processes_marked(const std::string& entry);

}  // namespace tlcoord
