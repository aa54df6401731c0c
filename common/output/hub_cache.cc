#include "common/output/hub_cache.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <string_view>
#include <utility>

#include "common/base/plain_characters.h"
#include "common/base/python_helper.h"
#include "common/base/text.h"
#include "proto/job.proto.h"
#include "proto/job/model.proto.h"

namespace tlcoord {
namespace {

std::string home_in(const Environment& environment) {
  if (environment.contains("HOME")) return environment.at("HOME");
  const passwd* user = getpwuid(getuid());
  return user != nullptr ? user->pw_dir : "/";
}

// Expands ~/, $NAME and ${NAME}, as huggingface_hub does. No shell has seen the values of a job's `env`.
std::string expanded(std::string path, const Environment& environment) {
  if (path == "~" || path.starts_with("~/")) path.replace(0, 1, home_in(environment));
  for (size_t at = path.find('$'); at != std::string::npos; at = path.find('$', at)) {
    const bool has_braces = path.compare(at, 2, "${") == 0;
    const size_t begin = at + (has_braces ? 2 : 1);
    size_t end = begin;
    while (is_alphanumeric_or(path[end], "_")) ++end;
    const auto variable = environment.find(path.substr(begin, end - begin));
    if (variable == environment.end() || (has_braces && path[end] != '}')) {
      ++at;
      continue;
    }
    path.replace(at, end - at + (has_braces ? 1 : 0), variable->second);
    at += variable->second.size();
  }
  return path;
}

// huggingface_hub's documented default. It is passed to the library, so the two cannot disagree.
fs::path cache_folder(const Environment& environment) {
  for (const auto& [name, below] :
       {std::pair("HF_HUB_CACHE", ""), std::pair("HUGGINGFACE_HUB_CACHE", ""), std::pair("HF_HOME", "/hub"),
        std::pair("XDG_CACHE_HOME", "/huggingface/hub")}) {
    if (const auto found = environment.find(name); found != environment.end() && !found->second.empty())
      return fs::absolute(expanded(found->second, environment) + below);
  }
  return fs::path(home_in(environment)) / ".cache/huggingface/hub";
}

}  // namespace

HubCache::HubCache(const v1::Job& job, Notify on_progress)
    : environment_(current_environment()), on_progress_(std::move(on_progress)) {
  for (const auto& variable : job.env()) environment_[variable.first] = variable.second;
}

fs::path HubCache::folder_of(const v1::ModelSource& model) const {
  return cache_folder(environment_) / ("models--" + join(split(model.name(), '/'), "--")) / "snapshots" /
         model.commit();
}

void HubCache::resolve(v1::ModelSource& model, const Notify& notify) const {
  if (!model.files().empty() && path_exists(folder_of(model) / "config.json")) return;
  const Json answer = Json::parse(ask(model, {}));
  model.set_commit(answer.at("commit").get<std::string>());
  model.clear_files();
  for (const Json& file : answer.at("files")) model.add_files(file.get<std::string>());
  if (const std::string notice = answer.at("notice"); !notice.empty()) notify("warning: " + notice);
}

std::vector<std::string> HubCache::missing(const v1::ModelSource& model, Files files) const {
  const fs::path folder = folder_of(model);
  std::vector<std::string> names(model.files().begin(), model.files().end());
  std::erase_if(names, [&](const std::string& name) {
    return (files == Files::kWithoutWeights && name.ends_with(".safetensors")) || is_visible(folder / name);
  });
  return names;
}

void HubCache::download(const v1::ModelSource& model, Files files) const {
  if (const std::vector<std::string> names = missing(model, files); !names.empty()) ask(model, names);
}

std::string HubCache::ask(const v1::ModelSource& model, const std::vector<std::string>& files) const {
  Json request = {{"name", model.name()},
                  {"revision", model.commit().empty() ? model.revision() : model.commit()},
                  {"cache", cache_folder(environment_).string()}};
  if (!files.empty()) request["files"] = files;
  try {
    PythonHelper helper("hub", request, "getting " + model.name() + " from the Hub", on_progress_,
                        environment_);
    return helper.next().value_or("");
  } catch (const InputError& error) {
    throw JobError("model.name", "{}", error.what());
  }
}

}  // namespace tlcoord
