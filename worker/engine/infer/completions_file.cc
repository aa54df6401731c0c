#include "worker/engine/infer/completions_file.h"

#include "common/base/text.h"

namespace tlcoord {
namespace {

constexpr int kVersion = 1;
constexpr int64_t kMaxSettingsBytes = 1 << 20;

void require_same_settings(const fs::path& path, const Json& settings, const fs::path& completions) {
  if (!path_exists(path))
    throw InputError("{} is there already, and tlcoord did not write it; move it, or choose another output",
                     completions.string());
  const Json saved = parse_json_object(read_file(path, kMaxSettingsBytes), path.string());
  if (member(saved, "version") != kVersion)
    throw InputError("{} has format version {}; upgrade tlcoord", path.string(),
                     member(saved, "version").dump());
  std::vector<std::string> changed;
  for (const auto& [key, value] : settings.items()) {
    if (member(saved, key) != value) changed.push_back(key);
  }
  if (changed.empty()) return;
  throw InputError(
      "{} was made with another {}; restore that to resume, choose another output, or pass --fresh to start "
      "over",
      completions.string(), join(changed, ", "));
}

}  // namespace

CompletionsFile::CompletionsFile(const fs::path& output, const Json& settings)
    : path_(output / "completions.jsonl") {
  const fs::path settings_path = output / ".completions.json";
  if (path_exists(path_) && File::open_to_read(path_).size() > 0) {
    require_same_settings(settings_path, settings, path_);
  } else {
    Json saved = settings;
    saved["version"] = kVersion;
    write_file_atomically(settings_path, saved.dump(1) + "\n");
  }
  // A new file, so that an earlier attempt that still runs writes to one that nobody reads.
  replace_file(path_, [&](File& draft) {
    keep_whole_lines(draft);
    file_.emplace(draft.path(), O_WRONLY | O_APPEND);
  });
}

// A kill can leave half a line, and a power cut zeros.
void CompletionsFile::keep_whole_lines(File& draft) {
  if (!path_exists(path_)) return;
  const MappedFile earlier(path_);
  const std::string_view text = earlier.bytes();
  size_t kept = 0;
  for (size_t end = 0; (end = text.find('\n', kept)) != std::string_view::npos; kept = end + 1, ++lines_) {
    const Json line = Json::parse(text.substr(kept, end - kept), nullptr, false);
    if (member(line, "index") != lines_) break;
  }
  draft.write(text.substr(0, kept));
}

void CompletionsFile::add(int64_t index, const OrderedJson& completion) {
  waiting_[index] = completion.dump(-1, ' ', false, OrderedJson::error_handler_t::replace) + "\n";
  std::string ready;
  for (; waiting_.contains(lines_); ++lines_) ready += waiting_.extract(lines_).mapped();
  if (!ready.empty()) file_->write(ready);
}

}  // namespace tlcoord
