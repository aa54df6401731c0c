#include "common/weights/checkpoint.h"

#include "common/base/hash.h"
#include "common/spec/model_config.h"

namespace tlcoord {

std::string shard_name(int rank) { return fmt::format("rank-{:05}.safetensors", rank); }

std::vector<Manifest::Entry> write_model_files(const fs::path& checkpoint, const ModelFiles& files) {
  std::vector<Manifest::Entry> entries;
  for (const auto& [name, content] : files) {
    write_file(checkpoint / name, content);
    entries.push_back({name, std::ssize(content), to_hex(checksum(content))});
  }
  return entries;
}

CheckpointReader::CheckpointReader(const fs::path& checkpoint)
    : manifest_(read_manifest(checkpoint)), shards_(checkpoint) {
  const auto check = [&](const Manifest::Entry& entry, std::string_view summed) {
    if (to_hex(checksum(summed)) != entry.checksum)
      throw DamagedCheckpoint("{}: its checksum does not match", (checkpoint / entry.name).string());
  };
  parse_checkpoint_part([&] {
    for (const auto* entries : {&manifest_.model_files, &manifest_.shards}) {
      for (const Manifest::Entry& entry : *entries) {
        const File file = File::open_to_read(checkpoint / entry.name);
        if (file.size() != entry.bytes)
          throw DamagedCheckpoint("{}: it has {} bytes, not {}", file.path().string(), file.size(),
                                  entry.bytes);
      }
    }
    for (const Manifest::Entry& entry : manifest_.model_files) {
      check(entry, model_files_[entry.name] = read_file(checkpoint / entry.name, entry.bytes));
    }
    for (const Manifest::Entry& entry : manifest_.shards) {
      check(entry, shards_.add(map_shard(File::open_to_read(checkpoint / entry.name))).header);
    }
  });
  v1::ModelSource model;
  model.set_path(checkpoint);
  model.set_config_json(model_files_["config.json"]);
  architecture_ = parse_model_config(model).architecture;
}

}  // namespace tlcoord
