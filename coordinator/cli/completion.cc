#include "coordinator/cli/completion.h"

#include "coordinator/cli/client.h"
#include "coordinator/cli/commands.h"
#include "coordinator/server/credentials.h"

namespace tlcoord {
namespace {

using Words = std::vector<std::string>;

// For a flag's value, or a positional.
Words values_of(const std::string& name, const std::string& config) {
  if (name == "ACTION") return kTokenActions;
  if (name == "--role") return kTokenRoles;
  if (name == "--format") return {"auto", "text", "jsonl", "json"};
  if (name == "--log-format") return {"text", "json"};
  if (name == "SIGNAL") return {"HUP", "INT", "TERM", "USR1", "USR2", "STOP", "CONT", "KILL"};
  if (name != "JOB" && name != "NODE") return {};
  Words values;
  try {
    Client client(read_access_file(find_client_config(config)));
    const v1::NodeList nodes = client.nodes();  // the first call fails at once if nobody listens
    if (name == "NODE") {
      for (const v1::NodeStatus& node : nodes.nodes()) values.push_back(node.info().name());
    } else {
      for (const v1::JobStatus& job : client.jobs()) values.push_back(job.id());
    }
  } catch (const Error&) {
    return {};  // the command itself will say why
  }
  return values;
}

Words candidates(const std::vector<Syntax>& commands, const Words& words) {
  Words all;
  if (words.size() == 1) {
    for (const Syntax& syntax : commands) all.push_back(syntax.command);
    all.insert(all.end(), {"--help", "--version"});
    return all;
  }
  const auto syntax = std::find_if(commands.begin(), commands.end(),
                                   [&](const Syntax& each) { return each.command == words.front(); });
  if (syntax == commands.end()) return {};

  std::string config;
  size_t positionals = 0;
  for (size_t i = 1; i + 1 < words.size(); ++i) {
    const auto takes_value = [&](const Syntax::Flag& flag) {
      return flag.takes_value && flag.name == words[i];
    };
    if (std::any_of(syntax->flags.begin(), syntax->flags.end(), takes_value)) {
      if (i + 2 == words.size()) return values_of(words[i], config);
      if (words[i] == "--config") config = words[i + 1];
      ++i;
    } else if (!words[i].starts_with('-')) {
      ++positionals;
    }
  }
  if (!words.back().starts_with('-'))
    return positionals < syntax->positionals.size() ? values_of(syntax->positionals[positionals], config)
                                                    : all;
  for (const Syntax::Flag& flag : syntax->flags) all.push_back(flag.name);
  return all;
}

}  // namespace

Words complete(const std::vector<Syntax>& commands, const Words& words) {
  if (words.empty()) return {};
  Words fitting = candidates(commands, words);
  std::erase_if(fitting, [&](const std::string& word) { return !word.starts_with(words.back()); });
  return fitting;
}

}  // namespace tlcoord
