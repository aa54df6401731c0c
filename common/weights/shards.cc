#include "common/weights/shards.h"

#include <cstring>
#include <sstream>

#include "common/base/hash.h"

namespace tlcoord {
namespace {

constexpr int64_t kBlockElements = 64 << 10;  // stays in the cache from the copy to the write

// A shard's later boxes of one tensor have this and a number after its name.
constexpr char kRepeatMark = '#';

std::string key_of(const std::string& name, Role role) {
  constexpr std::array kPrefixes = {"weight", "first_moment", "second_moment", "residual"};
  return fmt::format("{}/{}", kPrefixes[static_cast<size_t>(role)], name);
}

// A stored tensor's entry in its shard's metadata.
std::string placement_text(const Box& box, uint64_t hash) {
  return fmt::format("{} {} {}", box.rows.begin, box.cols.begin, to_hex(hash));
}

class MappedShard final : public ShardSource {
 public:
  explicit MappedShard(const File& file) : name_(file.path()), file_(file) {}

  std::string name() const override { return name_; }
  int64_t size() const override { return std::ssize(file_.bytes()); }
  std::string_view read(Range part) override {
    file_.release_pages();
    return file_.bytes().substr(part.begin, part.size());
  }

 private:
  std::string name_;
  MappedFile file_;
};

}  // namespace

uint64_t write_shard(File& file, const Ownership& owned, const ArenaSource& source,
                     SafetensorsMetadata metadata) {
  std::vector<std::tuple<const OwnedBox*, Role, std::string>> contents;
  std::vector<SafetensorsWriter::Entry> entries;
  const auto add = [&](const std::vector<OwnedBox>& boxes, Role role) {
    for (const OwnedBox& each : boxes) {
      std::string key = key_of(each.name, role);
      if (metadata.contains(key)) key += fmt::format("{}{}", kRepeatMark, entries.size());
      entries.push_back({key, {each.box.rows.size(), each.box.cols.size()}});
      metadata[key] = placement_text(each.box, 0);
      contents.emplace_back(&each, role, std::move(key));
    }
  };
  for (const Role role : kRoles) add(owned.weights, role);
  add(owned.residuals, Role::kResidual);

  SafetensorsWriter writer(file, std::move(entries), metadata);
  std::vector<float> block(kBlockElements);
  for (const auto& [each, role, key] : contents) {
    RunningChecksum sum;
    for (int64_t index = 0; index < ceil_div(each->box.elements(), kBlockElements); ++index) {
      const Range elements = chunk(each->box.elements(), kBlockElements, index);
      source(role, {each->offset + elements.begin, each->offset + elements.end}, block.data());
      const std::string_view bytes = bytes_of(block.data(), elements.size());
      sum.add(bytes);
      writer.append(bytes);
    }
    metadata[key] = placement_text(each->box, sum.value());
  }
  return checksum(writer.finish(metadata));
}

std::unique_ptr<ShardSource> map_shard(const File& file) { return std::make_unique<MappedShard>(file); }

SafetensorsIndex ShardSet::add(std::unique_ptr<ShardSource> shard) {
  ShardSource& source = *shards_.emplace_back(std::move(shard));
  SafetensorsIndex index(source.name(), source.size(), [&](Range part) { return source.read(part); });
  for (const auto& [key, tensor] : index.entries) {
    Stored stored{.shard = &source, .extent = tensor.extent};
    std::istringstream placement(index.metadata.contains(key) ? index.metadata.at(key) : "");
    int32_t row = 0;
    int32_t col = 0;
    if (!(placement >> row >> col >> stored.checksum) || tensor.dtype != "F32" || tensor.shape.size() != 2) {
      throw DamagedCheckpoint("{}: the entry of '{}' is malformed", source.name(), key);
    }
    stored.box = {{row, row + tensor.shape[0]}, {col, col + tensor.shape[1]}};
    stored_.emplace(key.substr(0, key.find(kRepeatMark)), std::move(stored));
  }
  return index;
}

void ShardSet::read(const std::string& name, Role role, const Box& box, float* out,
                    const std::function<bool(const Box&)>& is_wanted) const {
  const std::string key = key_of(name, role);
  int64_t covered = 0;
  for (auto [at, end] = stored_.equal_range(key); at != end; ++at) {
    const Stored& stored = at->second;
    const Box shared = intersect(box, stored.box);
    covered += shared.elements();
    if (shared.elements() == 0 || (is_wanted && !is_wanted(shared))) continue;
    const std::string_view bytes = stored.shard->read(stored.extent);
    if (to_hex(checksum(bytes)) != stored.checksum) {
      throw DamagedCheckpoint("{}: the checksum of '{}' does not match", stored.shard->name(), key);
    }
    const auto index_in = [&](const Box& frame, int64_t row) {
      return (row - frame.rows.begin) * frame.cols.size() + shared.cols.begin - frame.cols.begin;
    };
    for (int64_t row = shared.rows.begin; row < shared.rows.end; ++row) {
      std::memcpy(out + index_in(box, row), &bytes[index_in(stored.box, row) * sizeof(float)],
                  shared.cols.size() * sizeof(float));
    }
    stored.shard->read({});  // lets go of the bytes
  }
  if (covered != box.elements()) throw DamagedCheckpoint("{}: its shards do not cover '{}'", name_, key);
}

}  // namespace tlcoord
