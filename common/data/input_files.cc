#include "common/data/input_files.h"

#include <set>

#include "common/base/text.h"
#include "proto/job.proto.h"
#include "proto/job/data.proto.h"

namespace tlcoord {
namespace {

constexpr size_t kMaxFiles = 20'000;  // each takes a mapping, and Linux allows 65,530

}  // namespace

bool InputFiles::any(const std::function<bool(const DataFile&)>& holds) const {
  return std::ranges::any_of(training, holds) || std::ranges::any_of(validation, holds);
}

InputFiles find_input_files(const v1::Job& job, int vocabulary,
                            const std::function<bool(const fs::path&)>& is_output, const Notify& notify,
                            const Notify& on_progress) {
  std::set<fs::path> held_out;
  std::vector<std::string> left_out;
  const auto find = [&](const char* key, const google::protobuf::RepeatedPtrField<std::string>& patterns) {
    const auto is_wanted = [&](const fs::path& path, bool is_by_glob) {
      on_progress("looking for " + std::string(key));
      if (is_by_glob && is_output(path)) return false;
      if (!held_out.contains(fs::weakly_canonical(path))) return true;
      if (!is_by_glob)
        throw InputError("{} is in both data.train and data.validation; remove it from one", path.string());
      left_out.push_back(path);
      return false;
    };
    std::vector<DataFile> files;
    for (int entry = 0; entry < patterns.size(); ++entry) {
      const std::vector<fs::path> paths = expand_data_paths(
          key, {patterns[entry]},
          "the data must be at this path on every node, and a dataset of the Hub must be downloaded first",
          is_wanted);
      if (files.size() + paths.size() > kMaxFiles)
        throw InputError("{} names over {} files; join them into fewer, as 'tlcoord tokenize' does", key,
                         kMaxFiles);
      for (const fs::path& path : paths) {
        on_progress("reading " + path.string());
        files.push_back({path, detect_format(path, job.data().format(), vocabulary)});
        files.back().entry = entry;
      }
    }
    return files;
  };

  InputFiles files{.validation = find("data.validation", job.data().validation())};
  for (const DataFile& file : files.validation) held_out.insert(fs::canonical(file.path));
  files.training = find("data.train", job.data().train());
  if (!left_out.empty()) {
    notify(
        fmt::format("data.train leaves out {}{}, which data.validation has", left_out[0],
                    left_out.size() > 1 ? " and " + count_of(std::ssize(left_out) - 1, "other file") : ""));
  }
  return files;
}

}  // namespace tlcoord
