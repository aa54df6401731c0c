#include "common/weights/safetensors.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "common/base/arithmetic.h"
#include "common/base/json.h"
#include "common/base/text.h"

namespace tlcoord {
namespace {

static_assert(std::endian::native == std::endian::little, "weights and token files are read in place");

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;

template <typename T>
T load(const char* at) {
  T value;
  std::memcpy(static_cast<void*>(&value), at, sizeof value);
  return value;
}

uint64_t element_bytes(const std::string& dtype) {
  if (dtype.ends_with("64")) return 8;
  if (dtype.ends_with("32")) return 4;
  return dtype.ends_with("16") ? 2 : 1;
}

bool is_list_of_counts(const Json& value) {
  return value.is_array() &&
         std::all_of(value.begin(), value.end(), [](const Json& item) { return item.is_number_unsigned(); });
}

[[noreturn]] void refuse(const fs::path& path, std::string_view problem) {
  throw InputError("{}: {}; the file is damaged or not safetensors, so copy or download it again",
                   path.string(), problem);
}

SafetensorsIndex::Entry parse_entry(const fs::path& path, const std::string& name, const Json& entry,
                                    Range data) {
  const Json& offsets = member(entry, "data_offsets");
  if (!member(entry, "dtype").is_string() || !is_list_of_counts(member(entry, "shape")) ||
      !is_list_of_counts(offsets) || offsets.size() != 2) {
    refuse(path, fmt::format("the entry of '{}' is malformed", printable(name)));
  }
  const uint64_t begin = offsets[0];
  const uint64_t end = offsets[1];
  if (begin > end || end > static_cast<uint64_t>(data.size()))
    refuse(path, fmt::format("'{}' runs past the end of the file", printable(name)));
  SafetensorsIndex::Entry tensor{
      entry["dtype"],
      entry["shape"],
      {data.begin + static_cast<int64_t>(begin), data.begin + static_cast<int64_t>(end)}};
  uint64_t bytes = element_bytes(tensor.dtype);
  bool overflows = false;
  for (const uint64_t extent : tensor.shape) overflows |= __builtin_mul_overflow(bytes, extent, &bytes);
  if (overflows || bytes != end - begin)
    refuse(path, fmt::format("the size of '{}' does not match its shape", printable(name)));
  return tensor;
}

}  // namespace

void StoredTensor::read(int64_t first, int64_t step, int64_t count, float* out) const {
  TL_ASSERT(is_floating());
  const auto width = static_cast<int64_t>(element_bytes(dtype));
  TL_ASSERT(count == 0 || (first + (count - 1) * step + 1) * width <= std::ssize(bytes));
  const char* at = bytes.data() + first * width;
  if (dtype == "F32") {
    for (int64_t i = 0; i < count; ++i) out[i] = load<float>(at + i * step * width);
  } else if (dtype == "F16") {
    for (int64_t i = 0; i < count; ++i) out[i] = load<Float16>(at + i * step * width);
  } else {
    for (int64_t i = 0; i < count; ++i)
      out[i] = std::bit_cast<float>(uint32_t{load<uint16_t>(at + i * step * width)} << 16);
  }
}

SafetensorsIndex::SafetensorsIndex(const fs::path& path, int64_t size,
                                   const std::function<std::string(Range)>& read) {
  if (size < kLengthBytes) refuse(path, "it has no header");
  const auto header_bytes = load<uint64_t>(read({0, kLengthBytes}).data());
  if (header_bytes > std::min<uint64_t>(kMaxHeaderBytes, size - kLengthBytes))
    refuse(path, "its header is longer than the file or 100 MB");
  const Range data{kLengthBytes + static_cast<int64_t>(header_bytes), size};
  header = read({kLengthBytes, data.begin});

  const Json json = parse_json_object(header, path.string() + ": the header");
  std::vector<Range> extents;
  for (const auto& [name, entry] : json.items()) {
    if (name != "__metadata__") {
      extents.push_back(entries.emplace(name, parse_entry(path, name, entry, data)).first->second.extent);
      continue;
    }
    for (const auto& [key, value] : entry.items()) {
      if (!value.is_string()) refuse(path, "its metadata is not text");
      metadata[key] = value;
    }
  }

  std::sort(extents.begin(), extents.end(),
            [](Range a, Range b) { return std::pair(a.begin, a.end) < std::pair(b.begin, b.end); });
  int64_t covered = data.begin;
  for (const Range extent : extents) {
    if (extent.begin != covered) refuse(path, "its tensors overlap or leave gaps");
    covered = extent.end;
  }
  if (covered != size) refuse(path, "it has bytes after its last tensor");
}

SafetensorsFile::SafetensorsFile(fs::path path) : path_(std::move(path)), file_(path_) {
  if (file_.bytes().starts_with("version https://git-lfs")) {
    throw InputError("{} is a Git LFS pointer, not the weights; run 'git lfs pull' in its folder",
                     path_.string());
  }
  const auto read = [this](Range part) { return file_.bytes().substr(part.begin, part.size()); };
  const SafetensorsIndex index(path_, std::ssize(file_.bytes()),
                               [&](Range part) { return std::string(read(part)); });
  metadata_ = index.metadata;
  for (const auto& [name, entry] : index.entries)
    tensors_[name] = {entry.dtype, entry.shape, read(entry.extent)};
}

const char* safetensors_name_of(DType dtype) {
  if (dtype == DType::kBFloat16) return "BF16";
  return dtype == DType::kFloat16 ? "F16" : "F32";
}

int64_t SafetensorsEntry::bytes() const {
  int64_t total = size_of(dtype);
  for (const int64_t extent : shape) total *= extent;
  return total;
}

std::string safetensors_prefix(const std::vector<SafetensorsEntry>& entries,
                               const SafetensorsMetadata& metadata, int64_t multiple) {
  Json json = {{"__metadata__", metadata}};
  int64_t offset = 0;
  for (const SafetensorsEntry& entry : entries) {
    json[entry.name] = {{"dtype", safetensors_name_of(entry.dtype)},
                        {"shape", entry.shape},
                        {"data_offsets", {offset, offset + entry.bytes()}}};
    offset += entry.bytes();
  }
  std::string header = json.dump();
  const int64_t length = round_up(kLengthBytes + std::ssize(header), multiple) - kLengthBytes;
  header.resize(length, ' ');
  return std::string(bytes_of(&length, 1)) + header;
}

}  // namespace tlcoord
