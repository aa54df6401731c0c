// Where an uploaded job's files are.

#include "common/base/files.h"
#include "coordinator/core/job.h"
#include "proto/job.proto.h"
#include "proto/job/command.proto.h"
#include "proto/job/upload.proto.h"

namespace tlcoord {
namespace {

// A path that does not lie under `from` stays as it is.
std::string moved(const std::string& path, const fs::path& from, const fs::path& to) {
  if (!path.starts_with('/') || !is_within(path, from)) return path;
  const fs::path rest = fs::path(path).lexically_relative(from);
  return rest == "." ? to : to / rest;
}

}  // namespace

v1::Job Job::spec_in(const v1::NodeInfo& node, const std::string& folder_name) const {
  v1::Job job = spec();
  if (!job.has_upload()) return job;
  const fs::path from = spec().command().workdir();
  const fs::path to = fs::path(node.work_dir()) / folder_name;
  job.mutable_command()->set_workdir(to);
  job.set_output(moved(job.output(), from, to));
  for (std::string& word : *job.mutable_command()->mutable_words()) word = moved(word, from, to);
  return job;
}

// For a node of the current attempt.
std::string Job::folder_name_for(const std::string& node) const {
  if (!spec().has_upload()) return "";
  const int node_rank = node_rank_of(node);
  if (node_rank < record_.folders_size() && record_.folders(node_rank).node() == node)
    return record_.folders(node_rank).name();
  return fmt::format("{}-attempt-{}", spec().upload().folder(), record_.attempt().number());
}

const v1::JobFolder* Job::folder_to_fetch(const std::string& node) const {
  if (node_rank_of(node) >= record_.folders_size()) return nullptr;
  const v1::JobFolder& folder = record_.folders(node_rank_of(node));
  return folder.node().empty() || folder.node() == node ? nullptr : &folder;
}

void Job::note_folder(int node_rank, const std::string& node, const std::string& name, Effects& effects) {
  if (!spec().has_upload()) return;
  while (record_.folders_size() <= node_rank) record_.add_folders();
  v1::JobFolder& folder = *record_.mutable_folders(node_rank);
  if (folder.node() == node) return;
  if (!folder.node().empty()) effects.send_to.insert(folder.node());
  folder.set_node(node);
  folder.set_name(name);
  effects.store_jobs.insert(id());
}

// The checkpoint goes into the first node's folder, or into a new one if the save step must run elsewhere.
void Job::choose_folder_for_save(const std::string& node, Effects& effects) {
  if (!spec().has_upload()) return;
  if (!record_.folders().empty() && record_.folders(0).node() != node) strand_folder(0, effects);
  note_folder(0, node, fmt::format("{}-save-{}", spec().upload().folder(), record_.errands()), effects);
}

void Job::strand_folder(int node_rank, Effects& effects) {
  v1::JobFolder& folder = *record_.mutable_folders(node_rank);
  if (folder.node().empty()) return;
  add_notice(
      fmt::format("warning: the job goes on without what it wrote in its folder on {}, since that node is "
                  "gone; 'tlcoord download' fetches that once the node is back",
                  folder.node()));
  record_.add_stranded_folders()->Swap(&folder);
  effects.store_jobs.insert(id());
}

}  // namespace tlcoord
