#include "coordinator/cli/launch/flags.h"

#include <algorithm>
#include <cstdlib>

#include "common/base/error.h"
#include "common/base/text.h"

namespace tlcoord {
namespace {

enum class Fate { kKept, kNeedless, kRefused };

struct Flag {
  std::string name;
  std::string value;  // empty for a switch
  Fate fate;
  std::string text;  // its meaning, or what to do instead
  char letter = 0;
};

const std::vector<Flag> kFlags = {
    {"nnodes", "N|MIN:MAX", Fate::kKept, "How many nodes (1)"},
    {"nproc-per-node", "N|auto|cpu|gpu", Fate::kKept, "Ranks on each (1)"},
    {"max-restarts", "N", Fate::kKept, "For the whole job (0)"},
    {"module", "", Fate::kKept, "SCRIPT is a module, as for python -m", 'm'},
    {"no-python", "", Fate::kKept, "SCRIPT is any program"},
    {"standalone", "", Fate::kKept, "One node, whatever the rendezvous flags say"},
    {"rdzv-id", "ID", Fate::kKept,
     "TORCHELASTIC_RUN_ID; launches with the same rendezvous flags make one job"},
    {"role", "NAME", Fate::kKept, "ROLE_NAME (default)"},
    {"tee", "0-3|RANK:0-3,...", Fate::kKept,
     "Prefix standard output (1), error (2) or both (3), and keep them in files", 't'},
    {"redirects", "0-3|RANK:0-3,...", Fate::kKept, "Keep them in files only", 'r'},
    {"log-dir", "DIR", Fate::kKept, "Where those files go"},
    {"log-line-prefix-template", "TEXT", Fate::kKept,
     "With ${role_name}, ${local_rank}, ${rank} and ${hostname}"},
    {"local-ranks-filter", "RANK,...", Fate::kKept, "Show only these local ranks"},
    {"shutdown-timeout", "SECONDS", Fate::kKept, "From SIGTERM to SIGKILL (30)"},
    {"detach", "", Fate::kKept, "Print the job's id and return; the job runs on in the cluster"},
    {"upload", "", Fate::kKept, "Take a copy of this folder to the nodes"},
    {"config", "FILE", Fate::kKept, "The coordinator's client.yaml"},
    {"set", "KEY=VALUE", Fate::kKept, "Any key of a job file, such as priority=1; repeatable"},
    {"help", "", Fate::kKept, "Print this", 'h'},
    {"rdzv-backend", "NAME", Fate::kNeedless},
    {"rdzv-endpoint", "HOST:PORT", Fate::kNeedless},
    {"rdzv-conf", "LIST", Fate::kNeedless},
    {"master-addr", "HOST", Fate::kNeedless},
    {"master-port", "PORT", Fate::kNeedless},
    {"node-rank", "N", Fate::kNeedless},
    {"local-addr", "HOST", Fate::kNeedless},
    {"monitor-interval", "SECONDS", Fate::kNeedless},
    {"start-method", "NAME", Fate::kNeedless},
    {"exit-barrier-timeout", "SECONDS", Fate::kNeedless},
    {"run-path", "", Fate::kNeedless},
    {"numa-binding", "MODE", Fate::kRefused, "use --no-python with a script that runs numactl by LOCAL_RANK"},
    {"virtual-local-rank", "", Fate::kRefused, "pick the GPU by LOCAL_RANK in the program"},
    {"signals-to-handle", "LIST", Fate::kRefused,
     "SIGINT, SIGTERM, SIGQUIT and SIGHUP stop the job, and 'tlcoord signal' sends others"},
    {"logs-specs", "NAME", Fate::kRefused, "use --log-dir, or 'tlcoord logs'"},
    {"event-log-handler", "NAME", Fate::kRefused, "read 'tlcoord status --json'"},
    {"duplicate-stdout-filters", "LIST", Fate::kRefused, "pipe 'tlcoord logs --follow' through grep"},
    {"duplicate-stderr-filters", "LIST", Fate::kRefused, "pipe 'tlcoord logs --follow' through grep"},
    {"print-completion", "SHELL", Fate::kRefused, "see 'tlcoord launch --help'"},
};

const Flag& flag_for(const std::string& word) {
  std::string name = word.substr(2, word.find('=') - 2);
  std::replace(name.begin(), name.end(), '_', '-');
  std::vector<std::string> all;
  std::vector<const Flag*> begun;
  for (const Flag& flag : kFlags) {
    if (word[1] == '-' ? flag.name == name : flag.letter == word[1]) return flag;
    if (word[1] == '-' && flag.name.starts_with(name)) begun.push_back(&flag);
    all.push_back(flag.name);
  }
  if (begun.size() == 1) return *begun[0];
  const std::string nearest = nearest_word(name, all);
  throw InputError(
      "{} flag '{}'; {}", begun.empty() ? "unknown" : "ambiguous", word.substr(0, word.find('=')),
      nearest.empty() ? "see 'tlcoord launch --help'" : fmt::format("did you mean --{}?", nearest));
}

std::map<std::string, std::string> from_environment() {
  std::map<std::string, std::string> values;
  for (const Flag& flag : kFlags) {
    std::string variable = "PET_";
    for (const char c : flag.name) variable += c == '-' ? '_' : static_cast<char>(std::toupper(c));
    const char* value = std::getenv(variable.c_str());
    if (value != nullptr && (!flag.value.empty() || std::string_view(value) != "0"))
      values[flag.name] = value;
  }
  return values;
}

}  // namespace

LaunchFlags::LaunchFlags(const std::vector<std::string>& words) : values_(from_environment()) {
  auto at = words.begin();
  for (; at != words.end() && at->size() > 1 && at->starts_with('-') && *at != "--"; ++at) {
    const Flag& flag = flag_for(*at);
    const size_t equals = at->find('=');
    const size_t attached =
        equals != std::string::npos ? equals + 1 : (at->starts_with("--") || at->size() == 2 ? 0 : 2);
    std::string& value = values_[flag.name] = attached > 0 ? at->substr(attached) : "";
    if (flag.value.empty() && attached > 0) throw InputError("--{} takes no value", flag.name);
    if (!flag.value.empty() && attached == 0) {
      if (++at == words.end()) throw InputError("--{} needs a value: {}", flag.name, flag.value);
      value = *at;
    }
    if (flag.name == "set") overrides.push_back(value);
  }
  script.assign(at + (at != words.end() && *at == "--" ? 1 : 0), words.end());
  for (const Flag& flag : kFlags) {
    if (flag.fate == Fate::kRefused && has(flag.name))
      throw InputError("--{} is not supported; {}", flag.name, flag.text);
  }
}

std::vector<std::string> LaunchFlags::needless() const {
  std::vector<std::string> names;
  for (const Flag& flag : kFlags) {
    if (flag.fate == Fate::kNeedless && has(flag.name)) names.push_back("--" + flag.name);
  }
  return names;
}

std::string LaunchFlags::help() {
  Rows rows;
  std::string others;
  for (const Flag& flag : kFlags) {
    const std::string letter = flag.letter != 0 ? fmt::format("-{}, ", flag.letter) : "";
    if (flag.fate == Fate::kKept)
      rows.push_back({fmt::format("  {}--{} {}", letter, flag.name, flag.value), flag.text});
    if (flag.fate == Fate::kNeedless) others += " --" + flag.name;
  }
  return fmt::format(
      "Runs a program as torchrun would: on the configured cluster, else on this machine. Ctrl-C stops it.\n"
      "Usage: tlcoord launch [FLAGS] SCRIPT [ARGS...]\n\n{}\nAccepted, but needless here:{}\n",
      table(rows), others);
}

}  // namespace tlcoord
