#include "common/weights/hugging_face.h"

#include <fmt/ranges.h>

#include <set>

#include "common/base/hash.h"
#include "common/base/json.h"
#include "common/base/text.h"
#include "common/model/model_config.h"
#include "proto/model.proto.h"

namespace tlcoord {
namespace {

constexpr int64_t kMaxIndexBytes = 16 << 20;

}  // namespace

std::set<std::string> weight_files(const fs::path& folder) {
  const fs::path index = folder / kWeightsIndexName;
  if (path_exists(folder / kWeightsName)) return {kWeightsName};
  if (!path_exists(index)) {
    throw InputError(
        "{} has no model.safetensors on this node; download it, or convert other formats with Transformers' "
        "save_pretrained",
        folder.string());
  }
  const Json json = parse_json_object(read_text_file(index, kMaxIndexBytes), index.string());
  std::set<std::string> names;
  for (const Json& name : member(json, "weight_map")) {
    if (!name.is_string() || name.get<std::string>().find('/') != std::string::npos) {
      throw InputError("{}: weight_map holds {}, which is not a file of that folder", index.string(),
                       printable(name.dump()));
    }
    names.insert(name.get<std::string>());
  }
  return names;
}

PretrainedWeights::PretrainedWeights(const fs::path& folder, const v1::Architecture& model) {
  refuse_adapter_as_model(folder);
  const WeightNames& names = weight_names_of(model);
  Entries entries;
  for (const std::string& name : weight_files(folder)) {
    const SafetensorsFile& file = files_.emplace_back(folder / name);
    for (const auto& [key, tensor] : file.tensors()) {
      if (const std::optional<std::string> short_name = names.without_prefix(key))
        entries[*short_name] = {&file, &tensor};
    }
  }
  const std::vector<HuggingFaceTensor> wanted = hugging_face_tensors(model);
  if (model.tied_embeddings()) merge_tied_head(folder, wanted.front().name, entries);
  std::set<std::string> taken;
  for (const HuggingFaceTensor& tensor : wanted) taken.insert(take(folder, tensor, entries));
  for (const auto& [name, entry] : entries) {
    const bool is_old_buffer = name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
                               name.ends_with("rotary_emb.inv_freq");
    if (!taken.contains(name) && !is_old_buffer) {
      throw InputError("{}: '{}' has no place in the model that config.json describes",
                       entry.file->path().string(), printable(name));
    }
  }
}

// A tied model may store its embedding under either name, or under both.
void PretrainedWeights::merge_tied_head(const fs::path& folder, const std::string& embedding_name,
                                        Entries& entries) {
  const auto head = entries.extract("lm_head.weight");
  if (!head) return;
  const Entry embedding = entries.emplace(embedding_name, head.mapped()).first->second;
  if (embedding.tensor->bytes != head.mapped().tensor->bytes) {
    throw InputError(
        "{}: lm_head.weight differs from {}, though they are tied; set tie_word_embeddings to false "
        "in config.json",
        folder.string(), embedding_name);
  }
}

const std::string& PretrainedWeights::take(const fs::path& folder, const HuggingFaceTensor& wanted,
                                           const Entries& entries) {
  const bool is_stacked = !entries.contains(wanted.name) && wanted.stacked;
  const auto found = entries.find(is_stacked ? wanted.stacked->name : wanted.name);
  if (found == entries.end())
    throw InputError(
        "{}: the weights lack '{}', which config.json calls for; download the model again, or correct "
        "config.json",
        folder.string(), wanted.name);
  const std::string& name = found->first;
  const auto& [file, stored] = found->second;
  if (!stored->is_floating()) {
    throw InputError("{}: '{}' is {}; weights must be F32, F16 or BF16", file->path().string(), name,
                     printable(stored->dtype));
  }
  if (const std::vector<int64_t> shape = is_stacked ? wanted.stacked->shape : wanted.shape();
      stored->shape != shape) {
    throw InputError("{}: '{}' has shape {}, but config.json calls for {}", file->path().string(), name,
                     stored->shape, shape);
  }
  if (stored->shape.size() >= 2) dtypes_of_matrices_.insert(stored->dtype);

  const int64_t stored_cols = stored->shape.back();
  int64_t first = is_stacked ? wanted.stacked->first : 0;
  for (const ParameterSpec& part : wanted.parts) {
    places_[part.name] = {found->second, first, wanted.is_transposed ? 1 : stored_cols,
                          wanted.is_transposed ? stored_cols : 1};
    first += wanted.is_transposed ? part.rows : part.rows * part.cols;
  }
  return name;
}

void PretrainedWeights::read(const ParameterSpec& parameter, const Box& box, float* out) const {
  const Place& place = places_.at(parameter.name);
  for (int64_t row = box.rows.begin; row < box.rows.end; ++row, out += box.cols.size()) {
    place.entry.tensor->read(place.first + row * place.row_stride + box.cols.begin * place.col_stride,
                             place.col_stride, box.cols.size(), out);
  }
  place.entry.file->file().release_pages();
}

uint64_t PretrainedWeights::fingerprint() const {
  uint64_t hash = 0;
  for (const SafetensorsFile& file : files_) {
    hash = tlcoord::fingerprint(file.file().bytes(), hash);
    file.file().release_pages();
  }
  return hash;
}

DType PretrainedWeights::dtype() const {
  for (const DType narrow : {DType::kBFloat16, DType::kFloat16}) {
    if (dtypes_of_matrices_ == std::set<std::string>{safetensors_name_of(narrow)}) return narrow;
  }
  return DType::kFloat32;
}

bool has_pretrained_weights(const fs::path& folder) {
  if (!path_exists(folder / kWeightsName) && !path_exists(folder / kWeightsIndexName)) return false;
  return std::ranges::all_of(weight_files(folder),
                             [&](const std::string& name) { return path_exists(folder / name); });
}

}  // namespace tlcoord
