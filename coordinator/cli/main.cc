// tlcoord: the coordinator and the user's command line.

#include <CLI/CLI.hpp>
#include <map>

#include "common/base/log.h"
#include "common/base/text.h"
#include "common/rpc/resolver.h"
#include "common/spec/names.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/completion.h"
#include "coordinator/cli/examples.h"
#include "coordinator/cli/text_output.h"
#include "proto/control.proto.h"

namespace tlcoord {
namespace {

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "tlcoord " TLCOORD_VERSION);
    add_config(app_);
    declare_local_commands();
    declare_tokenize();
    declare_token();
    declare_admin_commands();
    declare_ssh_commands();
    declare_job_commands();
    declare_node_commands();
    app_.footer(examples_for(""));
  }

  int run(int argc, char** argv) {
    if (argc > 1 && std::string_view(argv[1]) == "launch") return launch_command({argv + 2, argv + argc});
    if (argc > 2 && std::string_view(argv[1]) == "complete") {  // then "--"; for deploy/completion
      for (const std::string& word : complete(syntax(), {argv + 3, argv + argc})) show(stdout, word + "\n");
      return kExitOk;
    }
    if (argc > 1 && argv[1][0] != '-') refuse_if_unknown(argv[1]);
    // The parser would take apart a word such as [a,b].
    char** const dashes = std::find(argv, argv + argc, std::string_view("--"));
    if (std::find(argv, dashes, std::string_view("exec")) != dashes && dashes != argv + argc) {
      command_words_.assign(dashes + 1, argv + argc);
      argc = static_cast<int>(dashes - argv);
    }
    try {
      app_.require_subcommand(0, 1);
      app_.parse(argc, argv);
    } catch (const CLI::Success& request) {
      return app_.exit(request);
    } catch (const CLI::ParseError& error) {
      const std::string command =
          app_.get_subcommands().empty() ? "" : app_.get_subcommands()[0]->get_name() + " ";
      throw InputError("{}; see 'tlcoord {}--help'", error.what(), command);
    }
    if (app_.get_subcommands().empty()) {
      show(stderr, app_.help());
      return kExitBadInput;
    }
    arguments_.words.insert(arguments_.words.end(), command_words_.begin(), command_words_.end());
    return handlers_.at(app_.get_subcommands()[0]->get_name())(arguments_);
  }

 private:
  using Handler = ExitStatus (*)(const Arguments&);

  CLI::App& command(const std::string& name, const std::string& summary, Handler handler) {
    handlers_[name] = handler;
    return *app_.add_subcommand(name, summary)->footer(examples_for(name));
  }

  std::vector<Syntax> syntax() const {
    std::vector<Syntax> all;
    for (const auto& [name, handler] : handlers_) {
      Syntax& syntax = all.emplace_back(Syntax{name});
      for (const CLI::Option* option : app_.get_subcommand(name)->get_options()) {
        if (option->get_positional()) syntax.positionals.push_back(option->get_name());
        for (const std::string& flag : option->get_lnames())
          syntax.flags.push_back({"--" + flag, option->get_expected_min() > 0});
      }
    }
    return all;
  }

  void refuse_if_unknown(const std::string& name) const {
    if (handlers_.contains(name)) return;
    std::vector<std::string> names;
    for (const auto& [known, handler] : handlers_) names.push_back(known);
    const std::string nearest = nearest_word(name, names);
    throw InputError("unknown command '{}'; {}", name,
                     nearest.empty() ? "see 'tlcoord --help'" : fmt::format("did you mean '{}'?", nearest));
  }

  CLI::App& add_config(CLI::App& app) {
    app.add_option("--config", arguments_.config,
                   "The coordinator's client.yaml (else $TLCOORD_CONFIG, ~/.config/tlcoord, /etc/tlcoord)")
        ->type_name("FILE");
    return app;
  }

  CLI::App& add_job_file(CLI::App& app) {
    app.add_option("JOB.yaml", arguments_.job_file, "The job file")->required();
    app.add_option("--set", arguments_.overrides, "Override a key, as in --set train.steps=100; repeatable")
        ->type_name("KEY=VALUE")
        ->allow_extra_args(false);
    return app;
  }

  CLI::App& add_job(CLI::App& app) {
    app.add_option("JOB", arguments_.job, "A job's id, or a name for the newest job that has it")->required();
    return add_config(app);
  }

  CLI::App& add_jobs(CLI::App& app) {
    app.add_option("JOB", arguments_.jobs, "Jobs' ids, or names")->required();
    return add_config(app);
  }

  CLI::App& add_fresh(CLI::App& app) {
    app.add_flag("--fresh", arguments_.fresh,
                 "Start over; the output's earlier run is moved aside, not deleted");
    return app;
  }

  void add_json(CLI::App& app) { app.add_flag("--json", arguments_.json, "Print JSON"); }

  CLI::App& add_http(CLI::App& app) {
    app.add_option("--http", arguments_.http, "Serve the dashboard, metrics and health checks there")
        ->type_name("HOST:PORT");
    return app;
  }

  void declare_local_commands() {
    add_http(add_fresh(add_job_file(command(
                 "run", "Run a job on this machine, with no cluster; Ctrl-C saves and stops", run_command))))
        .add_option("--workers", arguments_.workers, "How many workers to spread the ranks over")
        ->capture_default_str();

    add_json(add_job_file(
        command("plan", "Show a job's ranks, layers, memory and schedule without running it", plan_command)));

    add_job_file(command("preview", "Show the data's size, and samples with their counted tokens marked",
                         preview_command))
        .add_option("--samples", arguments_.samples, "How many samples to show, in the order of training")
        ->type_name("N")
        ->check(CLI::Range(0, 1 << 30))
        ->capture_default_str();

    CLI::App& exporting = command("export", "Write a checkpoint as a Hugging Face folder", export_command);
    exporting
        .add_option("CHECKPOINT", arguments_.checkpoint,
                    "A checkpoint, or a job's output folder for its newest")
        ->required();
    exporting.add_option("DIR", arguments_.folder, "A new or empty folder")->required();
    CLI::Option* adapter = exporting.add_flag("--adapter", arguments_.adapter,
                                              "Write a LoRA run's PEFT adapter, not the merged model");
    exporting.add_option("--dtype", arguments_.dtype, "Default: the job's export.dtype")
        ->check(CLI::IsMember({"fp32", "bf16", "fp16"}))
        ->excludes(adapter);
    exporting.add_option("--max-shard-size", arguments_.max_shard_size, "Default: 5GB")
        ->type_name("SIZE")
        ->excludes(adapter);
    exporting.add_option("--base", arguments_.base, "A LoRA run's base model, if it has moved")
        ->type_name("DIR")
        ->excludes(adapter);

    command("launch", "Run a program as torchrun would, on the cluster if there is one",
            [](const Arguments&) -> ExitStatus { throw InputError("put --config after 'launch'"); })
        .allow_extras();
  }

  void declare_tokenize() {
    CLI::App& app =
        command("tokenize", "Turn text, examples and chats into one token file for jobs", tokenize_command);
    app.add_option("FILE", arguments_.texts, "Files or globs, in order")->required();
    app.add_option("--tokenizer", arguments_.tokenizer,
                   "A model's folder or its id on the Hub, a tokenizer.json, or 'bytes'")
        ->type_name("PATH")
        ->required();
    app.add_option("-o,--output", arguments_.output, "The token file; it appears only once it is whole")
        ->type_name("FILE")
        ->required();
    app.add_option("--format", arguments_.format, "auto goes by each file's name")
        ->check(CLI::IsMember({"auto", "text", "jsonl", "json", "csv", "parquet"}))
        ->capture_default_str();
    app.add_option("--loss-on", arguments_.loss_on, "Which tokens of a chat count")
        ->check(CLI::IsMember({"assistant", "last", "all"}))
        ->capture_default_str();
    app.add_option("--chat-template", arguments_.chat_template,
                   "A Jinja file; default: the tokenizer's template")
        ->check(CLI::ExistingFile);
    app.add_option("--chat-date", arguments_.chat_date, "What the template takes for today")
        ->type_name("YYYY-MM-DD");
    app.add_option("--threads", arguments_.threads, "Default: all cores")->check(CLI::Range(1, 1024));
  }

  void declare_token() {
    CLI::App& token = command("token", "List, create, change, rotate or revoke access tokens", token_command);
    token.add_option("ACTION", arguments_.action, "create and rotate print the holder's config file")
        ->check(CLI::IsMember(kTokenActions))
        ->required();
    token.add_option("NAME", arguments_.name, "Shown as the owner of its jobs");
    token.add_option("--role", arguments_.role, "Default: client, which controls only its own jobs")
        ->check(CLI::IsMember({"client", "admin", "read-only", "worker"}));
    token.add_option("--user", arguments_.unix_user, "The Unix user that its jobs run as, or none")
        ->type_name("UNIX_USER");
    token
        .add_option("--max-gpus", arguments_.max_gpus,
                    "Its quota, which only restartable jobs may exceed, or none")
        ->type_name("N");
    token
        .add_option("--max-priority", arguments_.max_priority,
                    "The highest priority that it may ask for, or none")
        ->type_name("N");
    token
        .add_option("--state-dir", arguments_.state_dir,
                    "The coordinator's; not needed for a cluster that 'tlcoord up' has made")
        ->type_name("DIR");
    add_config(token);
  }

  void declare_ssh_commands() {
    CLI::App& up =
        add_config(command("up", "Make a cluster over SSH, add hosts to it, or upgrade it", up_command));
    up.add_option("HOST", arguments_.names,
                  "As for ssh. The first host of a new cluster also runs the coordinator");
    up.add_option("--address", arguments_.address,
                  "Where workers reach the coordinator (default: where SSH arrives, at port 7420)")
        ->type_name("HOST:PORT");
    up.add_option("--dir", arguments_.folder,
                  "On each host (default: ~/.local/share/tlcoord, or /opt/tlcoord for root)")
        ->type_name("DIR");
    up.add_flag("--sudo", arguments_.sudo,
                "Run the workers as root, so that each token's jobs can have their own Unix user");
    CLI::App& down = add_config(
        command("down", "Remove the cluster that 'up' has made, or some of its hosts", down_command));
    down.add_option("HOST", arguments_.names, "Default: all");
    down.add_flag("--now", arguments_.now,
                  "Stop the jobs that are in the way, and forget hosts that do not answer");
  }

  void declare_admin_commands() {
    CLI::App& init = command("init", "Only make a coordinator's credentials and config files", init_command);
    init.add_option("--state-dir", arguments_.state_dir, "The coordinator's")->type_name("DIR")->required();
    init.add_option("--address", arguments_.address, "Where workers and clients will reach it")
        ->type_name("HOST:PORT")
        ->required();

    CLI::App& backup = command("backup", "Copy a coordinator's state.db, also while it runs", backup_command);
    backup.add_option("--state-dir", arguments_.state_dir, "The coordinator's")->type_name("DIR")->required();
    backup.add_option("FILE", arguments_.output, "The copy")->required();

    CLI::App& serve = command("serve", "Be the coordinator", serve_command);
    serve.add_option("--state-dir", arguments_.state_dir, "Where its state, credentials and logs are kept")
        ->type_name("DIR")
        ->required();
    add_http(serve);
    serve.add_option("--log-format", arguments_.log_format, "How to write its log")
        ->check(CLI::IsMember({"text", "json"}))
        ->capture_default_str();
    serve.add_option("--listen", arguments_.listen, "The address to serve on; port 0 takes a free one")
        ->type_name("HOST:PORT")
        ->capture_default_str();
    serve.add_option("--heartbeat-interval", arguments_.heartbeat_interval, "How often workers report")
        ->type_name("TIME")
        ->capture_default_str();
    serve
        .add_option("--heartbeat-timeout", arguments_.heartbeat_timeout,
                    "The silence after which a node is lost")
        ->type_name("TIME")
        ->capture_default_str();
    serve.add_option("--retention", arguments_.retention, "How long finished jobs and their logs are kept")
        ->type_name("TIME")
        ->capture_default_str();
    serve.add_option("--log-limit", arguments_.log_limit, "The disk space for all logs; the oldest go first")
        ->type_name("SIZE")
        ->capture_default_str();
  }

  void declare_job_commands() {
    CLI::App& submit = add_config(
        add_fresh(add_job_file(command("submit", "Queue a job and print its id", submit_command))));
    submit.add_flag("--wait", arguments_.wait, "Follow the job to its end");
    submit.add_flag("--wait-for-workers", arguments_.wait_for_workers,
                    "Queue it even if the present workers could not hold it");

    submit.add_option("--sweep", arguments_.sweeps, "A job for each value; repeat it for every combination")
        ->type_name("KEY=A,B,C")
        ->allow_extra_args(false);
    CLI::App& jobs = add_config(command("jobs", "List the jobs", jobs_command));
    add_json(jobs);
    jobs.add_flag("-a,--all", arguments_.all, "Also those that ended over a day ago");
    jobs.add_option("--owner", arguments_.owners, "Only these owners' jobs")
        ->type_name("NAME,...")
        ->delimiter(',');
    jobs.add_option("--state", arguments_.states, "Only jobs in these states")
        ->delimiter(',')
        ->check(CLI::IsMember(names_of<v1::JobState>()));
    add_json(add_job(command("status", "Show a job's state, ranks and failures", status_command)));
    add_json(add_job(command("stacks", "Show where every rank is, grouped by place", stacks_command)));
    add_jobs(command("wait", "Follow jobs to their ends", wait_command));
    add_jobs(command("cancel", "Make jobs save and stop", cancel_command));

    add_job(command("signal", "Send a signal to every rank of a job", signal_command))
        .add_option("SIGNAL", arguments_.signal, "Such as USR1")
        ->required();
    CLI::App& logs = add_job(command("logs", "Print what a job's ranks wrote", logs_command));
    logs.add_flag("-f,--follow", arguments_.follow, "Go on until the job ends");
    logs.add_option("--rank", arguments_.rank, "Only this rank");
    logs.add_option("--attempt", arguments_.attempt, "Only this attempt, from 0");
    logs.add_option("-n,--tail", arguments_.tail,
                    "Only the last lines of each rank's streams, with their times")
        ->type_name("N")
        ->check(CLI::Range(0, INT32_MAX));
    logs.add_flag("-t,--timestamps", arguments_.timestamps, "Start each line with when it was written");
    CLI::App& exec =
        add_job(command("exec", "Run a command in the environment of a job's rank", exec_command));
    exec.add_option("--rank", arguments_.rank, "Default: 0");
    exec.add_option("COMMAND", arguments_.words, "After --");
    CLI::App& download =
        add_job(command("download", "Fetch the files that an uploaded job wrote", download_command));
    download.add_option("PATH", arguments_.path, "Only this file or folder of the job's workdir");
    download.add_option("--to", arguments_.folder, "Default: a folder with the job's id as its name")
        ->type_name("DIR");
  }

  void declare_node_commands() {
    add_json(add_config(command("nodes", "List the workers' nodes", nodes_command)));
    CLI::App& check = add_config(command("check", "Test nodes' devices and links", check_command));
    check.add_option("NODE", arguments_.names, "Default: all");
    add_json(check);
    CLI::App& drain =
        add_config(command("drain", "Move work off a node, and give it no more", drain_command));
    drain.add_option("NODE", arguments_.name)->required();
    drain.add_flag("--now", arguments_.now,
                   "Also end the jobs that cannot restart, which otherwise finish first");
    drain.add_option("--reason", arguments_.reason, "Shown by 'tlcoord nodes'");
    add_config(command("undrain", "Let a node take work again", undrain_command))
        .add_option("NODE", arguments_.name)
        ->required();
    add_config(command("remove", "Forget nodes whose workers are gone", remove_command))
        .add_option("NODE", arguments_.names)
        ->required();
  }

  CLI::App app_{"Trains models across machines, and carries on through failures.", "tlcoord"};
  Arguments arguments_;
  std::vector<std::string> command_words_;
  std::map<std::string, Handler> handlers_;
};

}  // namespace
}  // namespace tlcoord

int main(int argc, char** argv) {
  try {
    tlcoord::use_system_resolver();
    return tlcoord::CommandLine().run(argc, argv);
  } catch (const std::exception& error) {
    tlcoord::log::write_fatal_error("tlcoord", error.what());
    return tlcoord::exit_status_for(error);
  }
}
