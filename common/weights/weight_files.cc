#include "common/weights/weight_files.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <span>

#include "common/base/json.h"
#include "common/weights/hugging_face.h"

namespace tlcoord {
namespace {

constexpr const char* kExporterKey = "exporter";
constexpr int64_t kTransposeRows = 16;  // a cache line of floats
constexpr size_t kElementsWrittenAtOnce = 1 << 20;
constexpr float kLargestFloat16 = 65504;

using Tensors = std::span<const HuggingFaceTensor>;

SafetensorsEntry entry_of(const HuggingFaceTensor& tensor, const ExportedTensors& weights) {
  return {(tensor.has_prefix ? weights.prefix : "") + tensor.name, tensor.shape(), weights.dtype};
}

// [rows, cols] to [cols, rows]
std::vector<float> transposed(const std::vector<float>& from, int64_t cols) {
  const int64_t rows = std::ssize(from) / cols;
  std::vector<float> to(from.size());
  for (int64_t top = 0; top < rows; top += kTransposeRows) {
    for (int64_t col = 0; col < cols; ++col) {
      for (int64_t row = top; row < std::min(rows, top + kTransposeRows); ++row)
        to[col * rows + row] = from[row * cols + col];
    }
  }
  return to;
}

void write_values(std::span<const float> values, const std::string& name, DType dtype, File& file) {
  if (dtype == DType::kFloat32) return file.write(bytes_of(values.data(), values.size()));
  const auto overflows = [](float value) { return std::abs(value) > kLargestFloat16; };
  if (dtype == DType::kFloat16 && std::ranges::any_of(values, overflows))
    throw InputError("'{}' has values too large for fp16; export the model in bf16 or fp32", name);
  std::string bytes;
  for (size_t first = 0; first < values.size(); first += kElementsWrittenAtOnce) {
    const auto part = values.subspan(first, std::min(kElementsWrittenAtOnce, values.size() - first));
    bytes.resize(part.size() * size_of(dtype));
    narrow(part, dtype, bytes.data());
    file.write(bytes);
  }
}

void write_tensor(const HuggingFaceTensor& tensor, const ExportedTensors& weights, File& file) {
  std::vector<float> values;
  for (const ParameterSpec& part : tensor.parts) {
    for (const Box& box : weights.reads_in_bands ? bands_of(part.whole()) : std::vector{part.whole()}) {
      const size_t kept = tensor.is_transposed ? values.size() : 0;
      values.resize(kept + box.elements());
      weights.source(part, box, &values[kept]);
      if (!tensor.is_transposed) write_values(values, tensor.name, weights.dtype, file);
    }
  }
  if (tensor.is_transposed)
    write_values(transposed(values, tensor.parts.front().cols), tensor.name, weights.dtype, file);
}

void replace_with_tensors(const fs::path& path, Tensors tensors, const ExportedTensors& weights,
                          const std::function<void()>& before_commit) {
  std::vector<SafetensorsEntry> entries;
  for (const HuggingFaceTensor& tensor : tensors) entries.push_back(entry_of(tensor, weights));
  replace_file(path, [&](File& draft) {
    draft.write(safetensors_prefix(entries, {{"format", "pt"}, {kExporterKey, "tlcoord"}}));
    for (const HuggingFaceTensor& tensor : tensors) write_tensor(tensor, weights, draft);
    draft.sync();
    before_commit();
  });
}

// A tensor that is larger than the limit gets a shard to itself.
std::vector<Tensors> cut_into_shards(const ExportedTensors& weights, int64_t max_bytes) {
  std::vector<Tensors> shards;
  int64_t filled = 0;
  for (const HuggingFaceTensor& tensor : weights.tensors) {
    const int64_t bytes = entry_of(tensor, weights).bytes();
    if (shards.empty() || filled + bytes > max_bytes) {
      shards.emplace_back(&tensor, 0);
      filled = 0;
    }
    shards.back() = {shards.back().data(), shards.back().size() + 1};
    filled += bytes;
  }
  return shards;
}

// The files of the weights that the folder has now. None if those are missing or damaged.
std::set<std::string> files_in_use(const fs::path& folder) {
  try {
    return weight_files(folder);
  } catch (const FileError&) {
    throw;
  } catch (const InputError&) {
    return {};
  }
}

void remove_file(const fs::path& path) {
  std::error_code error;
  fs::remove(path, error);
  if (error) throw FileError("remove", path, error.value());
}

// Removes what a killed export left, and what an export has replaced.
void remove_unused_files(const fs::path& folder) {
  const std::set<std::string> used = files_in_use(folder);
  if (used.empty() || used.contains(kWeightsName)) remove_file(folder / kWeightsIndexName);
  for (const std::string& name : exported_shards(folder)) {
    if (!used.contains(name)) remove_file(folder / name);
  }
}

// The index commits all shards at once, so they must not overwrite those in use. Names that are taken get a
// suffix.
void write_shards(const fs::path& folder, const std::vector<Tensors>& shards, const ExportedTensors& weights,
                  const std::function<void()>& before_commit) {
  Json index;
  int64_t bytes = 0;
  for (size_t shard = 0; shard < shards.size(); ++shard) {
    std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, shards.size());
    while (path_exists(folder / name)) name.insert(name.rfind('.'), "-b");
    replace_with_tensors(folder / name, shards[shard], weights, before_commit);
    for (const HuggingFaceTensor& tensor : shards[shard]) {
      const SafetensorsEntry entry = entry_of(tensor, weights);
      index["weight_map"][entry.name] = name;
      bytes += entry.bytes();
    }
  }
  index["metadata"]["total_size"] = bytes;
  before_commit();
  write_file_atomically(folder / kWeightsIndexName, index.dump(2) + "\n");
  remove_file(folder / kWeightsName);  // which readers prefer to an index
}

}  // namespace

void write_weight_file(const fs::path& path, const ExportedTensors& weights,
                       const std::function<void()>& before_commit) {
  replace_with_tensors(path, weights.tensors, weights, before_commit);
}

void write_model_weights(const fs::path& folder, const ExportedTensors& weights, int64_t max_shard_bytes,
                         const std::function<void()>& before_commit) {
  before_commit();
  remove_unused_files(folder);
  const std::vector<Tensors> shards = cut_into_shards(weights, max_shard_bytes);
  if (shards.size() == 1) {
    write_weight_file(folder / kWeightsName, weights, before_commit);
  } else {
    write_shards(folder, shards, weights, before_commit);
  }
  remove_unused_files(folder);
  sync_folder(folder);
}

// The metadata comes first, so this also knows a file that has been cut short.
bool is_our_export(const fs::path& path) {
  const std::string mark = fmt::format(R"("{}":"tlcoord")", kExporterKey);
  return path_exists(path) && File::open_to_read(path).read_at(0, 256).find(mark) != std::string::npos;
}

std::vector<std::string> exported_shards(const fs::path& folder) {
  std::vector<std::string> names = list_folder(folder);
  std::erase_if(names, [&](const std::string& name) {
    return !name.starts_with("model-0") || !name.ends_with(".safetensors") || !is_our_export(folder / name);
  });
  return names;
}

}  // namespace tlcoord
