#include "common/weights/shards.h"

#include <set>
#include <sstream>

#include "common/base/hash.h"

namespace tlcoord {
namespace {

constexpr int64_t kCacheLineBytes = 64;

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
  void read(Range part, const Consume& consume) override {
    constexpr int64_t kMostResidentBytes = 32 * kBlockBytes;
    for (int64_t begin = part.begin; begin < part.end; begin += kMostResidentBytes) {
      const std::string_view resident =
          file_.bytes().substr(begin, std::min(kMostResidentBytes, part.end - begin));
      for (size_t at = 0; at < resident.size(); at += kBlockBytes) consume(resident.substr(at, kBlockBytes));
      MappedFile::release_pages(resident);
    }
  }

 private:
  std::string name_;
  MappedFile file_;
};

// Whether what the two boxes share is one run of elements in each.
bool shares_one_run(const Box& a, const Box& b) {
  return a.cols == b.cols || intersect(a, b).rows.size() == 1;
}

int64_t index_in(const Box& frame, int64_t row, int64_t col) {
  return (row - frame.rows.begin) * frame.cols.size() + col - frame.cols.begin;
}

ShardSet::Consume copying_to(float* out) {
  return [out](int64_t first, std::span<const float> values) { std::ranges::copy(values, out + first); };
}

}  // namespace

ShardLayout::ShardLayout(const Ownership& owned, const SafetensorsMetadata& longest_metadata) {
  std::set<std::string> keys;
  const auto add = [&](const std::vector<OwnedBox>& boxes, Role role) {
    for (const OwnedBox& each : boxes) {
      std::string key = key_of(each.name, role);
      if (!keys.insert(key).second) key += fmt::format("{}{}", kRepeatMark, entries_.size());
      tensors_.push_back({std::move(key), {each.box.rows.size(), each.box.cols.size()}});
      entries_.push_back({role, each});
    }
  };
  for (const Role role : kRoles) add(owned.weights, role);
  add(owned.residuals, Role::kResidual);

  prefix_bytes_ = std::ssize(prefix(longest_metadata, std::vector<uint64_t>(entries_.size())));
  file_bytes_ = prefix_bytes_;
  for (Entry& entry : entries_) {
    entry.file_offset = file_bytes_;
    file_bytes_ += entry.owned.box.elements() * kFloatBytes;
  }
}

std::string ShardLayout::prefix(SafetensorsMetadata metadata, const std::vector<uint64_t>& checksums) const {
  for (size_t index = 0; index < entries_.size(); ++index)
    metadata[tensors_[index].name] = placement_text(entries_[index].owned.box, checksums.at(index));
  std::string text =
      safetensors_prefix(tensors_, metadata, prefix_bytes_ > 0 ? prefix_bytes_ : kCacheLineBytes);
  TL_ASSERT(prefix_bytes_ == 0 || std::ssize(text) == prefix_bytes_);
  return text;
}

uint64_t shard_checksum(std::string_view prefix) { return checksum(prefix.substr(sizeof(uint64_t))); }

std::string stated_checksum(const SafetensorsIndex& shard, const std::string& tensor) {
  const std::string placement = shard.metadata.contains(tensor) ? shard.metadata.at(tensor) : "";
  return placement.substr(placement.rfind(' ') + 1);
}

SafetensorsIndex ShardSource::read_index() {
  return {name(), size(), [&](Range part) {
            std::string bytes;
            read(part, [&](std::string_view block) { bytes += block; });
            return bytes;
          }};
}

std::unique_ptr<ShardSource> map_shard(const File& file) { return std::make_unique<MappedShard>(file); }

SafetensorsIndex ShardSet::add(std::unique_ptr<ShardSource> shard) {
  ShardSource& source = *shards_.emplace_back(std::move(shard));
  SafetensorsIndex index = source.read_index();
  for (const auto& [key, tensor] : index.entries) {
    Stored stored{.key = key, .shard = &source, .extent = tensor.extent};
    std::istringstream placement(index.metadata.contains(key) ? index.metadata.at(key) : "");
    int32_t row = 0;
    int32_t col = 0;
    if (!(placement >> row >> col >> stored.checksum) || tensor.dtype != "F32" || tensor.shape.size() != 2 ||
        tensor.extent.begin % kFloatBytes != 0) {
      throw DamagedCheckpoint("{}: the entry of '{}' is malformed", source.name(), key);
    }
    stored.box = {{row, row + tensor.shape[0]}, {col, col + tensor.shape[1]}};
    stored_.emplace(key.substr(0, key.find(kRepeatMark)), std::move(stored));
  }
  return index;
}

// The checksum covers the whole stored box, so all of it is read.
void ShardSet::read_shared_part(const Stored& stored, const Box& box, const Consume& consume) {
  const Box shared = intersect(box, stored.box);
  const int64_t rows_in_run = shares_one_run(box, stored.box) ? shared.rows.size() : 1;
  int64_t row = shared.rows.begin;
  Range block;  // elements of the stored box
  RunningChecksum sum;
  stored.shard->read(stored.extent, [&](std::string_view bytes) {
    sum.add(bytes);
    block = {block.end, block.end + std::ssize(bytes) / kFloatBytes};
    const auto* values = reinterpret_cast<const float*>(bytes.data());
    for (; row < shared.rows.end; row += rows_in_run) {
      const int64_t first = index_in(stored.box, row, shared.cols.begin);
      const Range run{first, first + rows_in_run * shared.cols.size()};
      if (const Range part = intersect(run, block); !part.empty()) {
        consume(index_in(box, row, shared.cols.begin) + part.begin - run.begin,
                std::span(values + (part.begin - block.begin), part.size()));
      }
      if (run.end > block.end) break;  // the run goes on in a later block
    }
  });
  if (to_hex(sum.value()) != stored.checksum)
    throw DamagedCheckpoint("{}: the checksum of '{}' does not match", stored.shard->name(), stored.key);
}

void ShardSet::read(const std::string& name, Role role, const Box& box, const Consume& consume,
                    const Filter& is_wanted) const {
  const std::string key = key_of(name, role);
  std::vector<const Stored*> sources;
  int64_t covered = 0;
  for (auto [at, end] = stored_.equal_range(key); at != end; ++at) {
    const Box shared = intersect(box, at->second.box);
    covered += shared.elements();
    if (shared.elements() > 0 && (!is_wanted || is_wanted(shared))) sources.push_back(&at->second);
  }
  if (covered != box.elements()) throw DamagedCheckpoint("{}: its shards do not cover '{}'", name_, key);

  if (std::ranges::all_of(sources, [&](const Stored* stored) { return shares_one_run(box, stored->box); })) {
    for (const Stored* stored : sources) read_shared_part(*stored, box, consume);
    return;
  }
  // Another tp cut the columns differently. Row by row, the copies to a GPU would be too small.
  std::vector<float> whole(box.elements());
  for (const Stored* stored : sources) read_shared_part(*stored, box, copying_to(whole.data()));
  consume(0, whole);
}

void ShardSet::read(const std::string& name, Role role, const Box& box, float* out) const {
  read(name, role, box, copying_to(out));
}

}  // namespace tlcoord
