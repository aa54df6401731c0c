#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/base/text.h"

namespace tlcoord {

// The end of a command's --help; "" stands for the program's own. `launch` has a help of its own.
inline std::string examples_for(const std::string& command) {
  static const std::map<std::string, std::vector<std::string>> examples = {
      {"",
       {"plan job.yaml", "run job.yaml --http 127.0.0.1:7421", "submit job.yaml --wait", "submit --help"}},
      {"run",
       {"run job.yaml --set train.steps=100", "run job.yaml --fresh",
        "run job.yaml --workers 2 --http 127.0.0.1:7421"}},
      {"plan", {"plan job.yaml --set parallel.pp=4", "plan job.yaml --json"}},
      {"preview", {"preview job.yaml", "preview job.yaml --samples 10 --set data.loss_on=last"}},
      {"export", {"export runs/job model-folder"}},
      {"tokenize", {"tokenize 'corpus/*.jsonl' --tokenizer model-folder --output corpus.tokens"}},
      {"launch", {"launch --nnodes 2 --nproc-per-node 8 train.py"}},
      {"token",
       {"token create research --user research --max-gpus 16 --max-priority 0 > research.yaml",
        "token create prometheus --role read-only --state-dir state > prometheus.yaml"}},
      {"init", {"init --state-dir state --address head.example.com:7420"}},
      {"backup", {"backup --state-dir state state-backup.db"}},
      {"serve", {"serve --state-dir state --listen 0.0.0.0:7420 --http 127.0.0.1:7421"}},
      {"submit",
       {"submit job.yaml --wait", "submit job.yaml --set priority=10 --wait-for-workers",
        "submit job.yaml --sweep train.optimizer.lr=1e-4,3e-4 --sweep train.seed=1,2"}},
      {"jobs", {"jobs --owner research --state queued,running", "jobs --json"}},
      {"up", {"up node-1 node-2", "up admin@node-3 --sudo"}},
      {"down", {"down", "down node-2"}},
      {"check", {"check", "check node-7 --json"}},
      {"remove", {"remove node-7"}},
      {"exec", {"exec job-12 -- bash", "exec job-12 --rank 3 -- nvidia-smi"}},
      {"download", {"download job-12", "download job-12 runs --to ."}},
      {"nodes", {"nodes --config client.yaml"}},
      {"status", {"status job-12", "status shakespeare --json"}},
      {"stacks", {"stacks job-12", "stacks job-12 --json"}},
      {"wait", {"wait job-12"}},
      {"cancel", {"cancel job-12 job-13"}},
      {"signal", {"signal job-12 USR1"}},
      {"drain", {"drain node-7", "drain node-7 --now --reason 'new disks'"}},
      {"undrain", {"undrain node-7"}},
      {"logs", {"logs job-12 --follow --rank 0", "logs job-12 --tail 20", "logs job-12 --attempt 0"}}};
  return "Examples:\n  tlcoord " + join(examples.at(command), "\n  tlcoord ");
}

}  // namespace tlcoord
