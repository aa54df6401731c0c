#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/base/address.h"
#include "common/base/dtype.h"
#include "common/base/error.h"
#include "common/rpc/access_file.h"

namespace tlcoord {

inline const std::vector<std::string> kTokenActions = {"list", "create", "set", "rotate", "revoke"};
inline const std::map<std::string, DType> kExportDtypes = {
    {"fp32", DType::kFloat32}, {"bf16", DType::kBFloat16}, {"fp16", DType::kFloat16}};

// Every flag and argument of the command line. Each command reads those that it declares in main.cc.
struct Arguments {
  std::string config;
  std::string job_file;
  std::vector<std::string> overrides;
  std::string job;
  std::vector<std::string> jobs;
  std::vector<std::string> sweeps;
  std::vector<std::string> names;  // of nodes or hosts
  std::vector<std::string> words;  // of a command
  std::vector<std::string> owners;
  std::vector<std::string> states;
  bool all = false;
  std::optional<int> tail;
  bool timestamps = false;
  std::string path;
  std::string reason;
  bool json = false;
  bool fresh = false;
  bool now = false;
  bool wait = false;
  bool wait_for_workers = false;
  int workers = 1;

  bool follow = false;
  std::optional<int> rank;
  std::optional<int> attempt;

  std::string checkpoint;
  std::string folder;
  std::string dtype;
  std::string max_shard_size;
  std::string base;
  bool adapter = false;

  std::vector<std::string> texts;
  std::string tokenizer;
  std::string output;
  std::string format = "auto";
  std::optional<int> threads;
  std::string loss_on = "assistant";
  std::string chat_template;
  std::string chat_date;
  int samples = 3;

  std::string state_dir;
  std::string listen = "127.0.0.1:7420";
  std::string address;
  std::optional<std::string> http;
  std::string log_format = "text";
  std::string heartbeat_interval = "1s";
  std::string heartbeat_timeout = "5s";
  std::string retention = "30d";
  std::string log_limit = "10GiB";

  std::string signal;
  std::string name;  // of a node or a token
  std::string action;
  std::string role;
  std::optional<std::string> unix_user;
  std::optional<std::string> max_gpus;
  std::optional<std::string> max_priority;
  bool sudo = false;
};

inline std::optional<HostPort> http_address(const Arguments& arguments) {
  return arguments.http ? std::optional(HostPort::parse(*arguments.http, "--http")) : std::nullopt;
}

inline Access client_access(const Arguments& arguments) {
  return read_access_file(find_client_config(arguments.config));
}

// Commands that need no cluster.
ExitStatus run_command(const Arguments& arguments);
ExitStatus plan_command(const Arguments& arguments);
ExitStatus preview_command(const Arguments& arguments);
ExitStatus export_command(const Arguments& arguments);
ExitStatus tokenize_command(const Arguments& arguments);

// Commands that work on the coordinator's state folder.
ExitStatus init_command(const Arguments& arguments);
ExitStatus backup_command(const Arguments& arguments);
ExitStatus serve_command(const Arguments& arguments);
ExitStatus token_command(const Arguments& arguments);

// Commands that call a coordinator.
ExitStatus submit_command(const Arguments& arguments);
ExitStatus wait_command(const Arguments& arguments);
ExitStatus cancel_command(const Arguments& arguments);
ExitStatus status_command(const Arguments& arguments);
ExitStatus stacks_command(const Arguments& arguments);
ExitStatus jobs_command(const Arguments& arguments);
ExitStatus nodes_command(const Arguments& arguments);
ExitStatus logs_command(const Arguments& arguments);
ExitStatus signal_command(const Arguments& arguments);
ExitStatus drain_command(const Arguments& arguments);
ExitStatus undrain_command(const Arguments& arguments);
ExitStatus remove_command(const Arguments& arguments);
ExitStatus check_command(const Arguments& arguments);
ExitStatus exec_command(const Arguments& arguments);
ExitStatus download_command(const Arguments& arguments);

// Commands that work on hosts over SSH.
ExitStatus up_command(const Arguments& arguments);
ExitStatus down_command(const Arguments& arguments);
// Runs `tlcoord token` on the head of the cluster that `up` has made.
ExitStatus remote_token_command(const Arguments& arguments);

// Runs locally or on a cluster. It has torchrun's syntax, so it has its own parser.
ExitStatus launch_command(const std::vector<std::string>& words);

}  // namespace tlcoord
