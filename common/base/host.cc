#include "common/base/host.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <map>
#include <vector>

#include "common/base/arithmetic.h"
#include "common/base/text.h"
#include "common/base/units.h"

namespace tlcoord {
namespace {

// This process's cgroup and its ancestors, under version 2 and under version 1's `controller`.
std::vector<fs::path> cgroup_folders(std::string_view controller) {
  std::vector<fs::path> folders;
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const std::vector<std::string> fields = split(line, ':');
    if (fields.size() != 3) continue;
    const std::vector<std::string> controllers = split(fields[1], ',');
    if (!fields[1].empty() && std::count(controllers.begin(), controllers.end(), controller) == 0) continue;
    folders.push_back(fs::path("/sys/fs/cgroup") / fields[1]);
    for (const fs::path& part : fs::path(fields[2]).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

// The file's leading numbers; 0 where it is missing or says "max".
std::array<int64_t, 2> read_limits(const fs::path& path) {
  std::array<int64_t, 2> numbers{};
  std::ifstream(path) >> numbers[0] >> numbers[1];
  return numbers;
}

}  // namespace

int usable_cores() {
  cpu_set_t allowed;
  int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed)
                                                                      : sysconf(_SC_NPROCESSORS_ONLN);
  for (const fs::path& folder : cgroup_folders("cpu")) {
    const std::array version1{read_limits(folder / "cpu.cfs_quota_us")[0],
                              read_limits(folder / "cpu.cfs_period_us")[0]};
    for (const auto& [quota, period] : {read_limits(folder / "cpu.max"), version1}) {
      if (quota > 0 && period > 0) cores = std::min(cores, ceil_div(quota, period));
    }
  }
  return static_cast<int>(cores);
}

int64_t usable_memory_bytes() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const fs::path& folder : cgroup_folders("memory")) {
    for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
      if (const int64_t limit = read_limits(folder / name)[0]; limit > 0) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

double peak_flops_of_core() {
  std::map<std::string, std::string, std::less<>> first_cpu;
  std::ifstream cpus("/proc/cpuinfo");
  for (std::string line; std::getline(cpus, line) && !line.empty();) {
    const std::vector<std::string> fields = split(line, ':');
    first_cpu.emplace(trim(fields.front()), trim(fields.back()));
  }
  const auto number = [&](const char* key) { return parse_number(first_cpu[key]).value_or(0); };
  const auto has = [&](const char* flag) { return first_cpu["flags"].find(flag) != std::string::npos; };
  const int64_t most_kilohertz = read_limits("/sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq")[0];
  const double hertz = most_kilohertz > 0 ? 1e3 * most_kilohertz : 1e6 * number("cpu MHz");
  // Two units, each of which multiplies and adds a vector in a cycle. Hyperthreads share them.
  const int per_cycle = has(" avx512f") ? 64 : has(" fma") ? 32 : 0;
  return hertz * per_cycle * (number("siblings") > 0 ? number("cpu cores") / number("siblings") : 1);
}

bool cores_double_in_bf16() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

std::string host_name() {
  std::array<char, 256> name{};
  if (gethostname(name.data(), name.size() - 1) != 0) throw Error("gethostname failed: {}", errno_text());
  return name.data();
}

fs::path python_folder() {
  return fs::read_symlink("/proc/self/exe").parent_path().parent_path() / "share/tlcoord/python";
}

fs::path cuda_library_path() {
  const fs::path name = "libtlcoord_cuda.so";
  const char* search_path = std::getenv("LD_LIBRARY_PATH");
  for (const std::string& folder : split(search_path != nullptr ? search_path : "", ':')) {
    if (!folder.empty() && is_visible(folder / name)) return folder / name;
  }
  return fs::read_symlink("/proc/self/exe").parent_path().parent_path() / "lib" / name;
}

fs::path sibling_program(std::string_view name) {
  fs::path path = fs::read_symlink("/proc/self/exe").parent_path() / name;
  if (access(path.c_str(), X_OK) != 0) {
    throw InputError("{} is missing; tlcoord, tlworker, tlrank and tlkeeper belong in one folder",
                     path.string());
  }
  return path;
}

void raise_descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace tlcoord
