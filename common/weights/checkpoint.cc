#include "common/weights/checkpoint.h"

#include <sstream>

#include "common/base/hash.h"
#include "common/spec/model_config.h"

namespace tlcoord {
namespace {

std::string key_of(const LogicalTensor& tensor, Role role) {
  constexpr std::array kPrefixes = {"weight", "first_moment", "second_moment"};
  return fmt::format("{}/{}", kPrefixes[static_cast<size_t>(role)], tensor.name);
}

// A stored tensor's entry in its shard's metadata.
std::string placement_text(const Box& box, uint64_t hash) {
  return fmt::format("{} {} {}", box.rows.begin, box.cols.begin, to_hex(hash));
}

}  // namespace

std::string shard_name(int rank) { return fmt::format("rank-{:05}.safetensors", rank); }

Manifest::Entry write_shard(const fs::path& checkpoint, int rank, const ParameterLayout& layout,
                            const PieceSource& source) {
  std::vector<std::pair<const Piece*, Role>> contents;
  std::vector<SafetensorsWriter::Entry> entries;
  SafetensorsMetadata metadata;
  for (const Role role : kRoles) {
    for (const Piece& piece : layout.pieces) {
      if (!piece.owned) continue;
      contents.emplace_back(&piece, role);
      entries.push_back({key_of(piece.tensor, role), {piece.box.rows.size(), piece.box.cols.size()}});
      metadata[entries.back().name] = placement_text(piece.box, 0);
    }
  }
  SafetensorsWriter writer(checkpoint / shard_name(rank), std::move(entries), metadata);
  for (const auto& [piece, role] : contents) {
    const std::span<const float> values = source(*piece, role);
    const std::string_view bytes = bytes_of(values.data(), values.size());
    metadata[key_of(piece->tensor, role)] = placement_text(piece->box, checksum(bytes));
    writer.append(bytes);
  }
  const std::string header = writer.finish(metadata);
  return {shard_name(rank), writer.size(), to_hex(checksum(header))};
}

std::vector<Manifest::Entry> write_model_files(const fs::path& checkpoint, const ModelFiles& files) {
  std::vector<Manifest::Entry> entries;
  for (const auto& [name, content] : files) {
    write_file(checkpoint / name, content);
    entries.push_back({name, std::ssize(content), to_hex(checksum(content))});
  }
  return entries;
}

CheckpointReader::CheckpointReader(const fs::path& checkpoint)
    : folder_(checkpoint), manifest_(read_manifest(checkpoint)) {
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
      check(entry, shards_.emplace_back(checkpoint / entry.name).header());
      index(shards_.back());
    }
  });
  v1::ModelSource model;
  model.set_path(checkpoint);
  model.set_config_json(model_files_["config.json"]);
  architecture_ = parse_model_config(model).architecture;
}

void CheckpointReader::index(const SafetensorsFile& shard) {
  for (const auto& [key, tensor] : shard.tensors()) {
    Stored stored{.shard = &shard, .tensor = &tensor};
    std::istringstream placement(shard.metadata().contains(key) ? shard.metadata().at(key) : "");
    int32_t row = 0;
    int32_t col = 0;
    if (!(placement >> row >> col >> stored.checksum) || tensor.dtype != "F32" || tensor.shape.size() != 2) {
      throw DamagedCheckpoint("{}: the entry of '{}' is malformed", shard.path().string(), key);
    }
    stored.box = {{row, row + tensor.shape[0]}, {col, col + tensor.shape[1]}};
    stored_.emplace(key, std::move(stored));
  }
}

void CheckpointReader::read(const LogicalTensor& tensor, Role role, const Box& box, float* out) const {
  const std::string key = key_of(tensor, role);
  int64_t covered = 0;
  for (auto [at, end] = stored_.equal_range(key); at != end; ++at) {
    const Stored& stored = at->second;
    const Box shared = intersect(box, stored.box);
    if (shared.elements() == 0) continue;
    if (to_hex(checksum(stored.tensor->bytes)) != stored.checksum) {
      throw DamagedCheckpoint("{}: the checksum of '{}' does not match", stored.shard->path().string(), key);
    }
    const auto index_in = [&](const Box& frame, int64_t row) {
      return (row - frame.rows.begin) * frame.cols.size() + shared.cols.begin - frame.cols.begin;
    };
    for (int64_t row = shared.rows.begin; row < shared.rows.end; ++row) {
      stored.tensor->read(index_in(stored.box, row), 1, shared.cols.size(), out + index_in(box, row));
    }
    covered += shared.elements();
    stored.shard->file().release_pages();
  }
  if (covered != box.elements())
    throw DamagedCheckpoint("{}: its shards do not cover '{}'", folder_.string(), key);
}

}  // namespace tlcoord
