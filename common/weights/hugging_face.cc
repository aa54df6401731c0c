#include "common/weights/hugging_face.h"

#include <fmt/ranges.h>

#include <set>

#include "common/base/hash.h"
#include "common/base/json.h"
#include "common/base/text.h"
#include "common/spec/architecture.h"

namespace tlcoord {
namespace {

constexpr const char* kExporterKey = "exporter";
constexpr int64_t kMaxIndexBytes = 16 << 20;
constexpr int64_t kTransposeRows = 16;  // a cache line of floats

// Of every name but the head's. A base model's files lack it.
std::string_view prefix_of(const v1::Architecture& model) {
  return is_gpt2(model) ? "transformer." : "model.";
}

// Where Transformers stores a logical tensor.
struct Place {
  std::string name;
  int part = 0;  // c_attn holds query, key and value side by side
  int parts = 1;
  bool transposed = false;  // Conv1D weights are [in, out]

  std::vector<int64_t> shape(const LogicalTensor& tensor) const {
    if (!tensor.is_matrix) return {parts * tensor.cols};
    if (transposed) return {tensor.cols, parts * tensor.rows};
    return {tensor.rows, tensor.cols};
  }
};

Place place_of(const LogicalTensor& tensor, const v1::Architecture& model) {
  static const std::map<std::string, Place> in_gpt2 = {{"tokens", {"wte"}},
                                                       {"positions", {"wpe"}},
                                                       {"final_norm", {"ln_f"}},
                                                       {"head", {"lm_head"}},
                                                       {"attention_norm", {"ln_1"}},
                                                       {"query", {"attn.c_attn", 0, 3}},
                                                       {"key", {"attn.c_attn", 1, 3}},
                                                       {"value", {"attn.c_attn", 2, 3}},
                                                       {"attention_out", {"attn.c_proj"}},
                                                       {"mlp_norm", {"ln_2"}},
                                                       {"up", {"mlp.c_fc"}},
                                                       {"down", {"mlp.c_proj"}}};
  static const std::map<std::string, Place> in_llama = {{"tokens", {"embed_tokens"}},
                                                        {"final_norm", {"norm"}},
                                                        {"head", {"lm_head"}},
                                                        {"attention_norm", {"input_layernorm"}},
                                                        {"query_norm", {"self_attn.q_norm"}},
                                                        {"key_norm", {"self_attn.k_norm"}},
                                                        {"query", {"self_attn.q_proj"}},
                                                        {"key", {"self_attn.k_proj"}},
                                                        {"value", {"self_attn.v_proj"}},
                                                        {"attention_out", {"self_attn.o_proj"}},
                                                        {"mlp_norm", {"post_attention_layernorm"}},
                                                        {"gate", {"mlp.gate_proj"}},
                                                        {"up", {"mlp.up_proj"}},
                                                        {"down", {"mlp.down_proj"}}};
  const std::vector<std::string> words = split(tensor.name, '.');
  Place place = (is_gpt2(model) ? in_gpt2 : in_llama).at(words[words.size() - 2]);
  place.name += "." + words.back();
  if (tensor.part == LogicalTensor::Part::kLayer) {
    place.name = fmt::format("{}.{}.{}", is_gpt2(model) ? "h" : "layers", tensor.layer, place.name);
    place.transposed = is_gpt2(model) && tensor.is_matrix;
  }
  return place;
}

std::set<std::string> weight_files(const fs::path& folder) {
  const fs::path index = folder / "model.safetensors.index.json";
  if (path_exists(folder / "model.safetensors")) return {"model.safetensors"};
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

}  // namespace

PretrainedWeights::PretrainedWeights(const fs::path& folder, const v1::Architecture& model) : model_(model) {
  if (path_exists(folder / "adapter_config.json")) {
    throw InputError(
        "{} has a PEFT adapter (adapter_config.json), which this release cannot apply; merge it with PEFT's "
        "merge_and_unload, or move it out of the folder to use the base weights",
        folder.string());
  }
  const std::string_view prefix = prefix_of(model);
  for (const std::string& name : weight_files(folder)) {
    const SafetensorsFile& file = files_.emplace_back(folder / name);
    for (const auto& [key, tensor] : file.tensors())
      entries_[key.substr(key.starts_with(prefix) ? prefix.size() : 0)] = {&file, &tensor};
  }
  if (model.tied_embeddings()) merge_tied_head(folder);
  check_against_model(folder);
}

// A tied model may store its embedding under either name, or under both.
void PretrainedWeights::merge_tied_head(const fs::path& folder) {
  const auto head = entries_.extract("lm_head.weight");
  if (!head) return;
  const std::string name = place_of(describe(model_).front(), model_).name;
  const Entry embedding = entries_.emplace(name, head.mapped()).first->second;
  if (embedding.tensor->bytes != head.mapped().tensor->bytes) {
    throw InputError(
        "{}: lm_head.weight differs from {}, though they are tied; set tie_word_embeddings to false "
        "in config.json",
        folder.string(), name);
  }
}

void PretrainedWeights::check_against_model(const fs::path& folder) const {
  std::set<std::string> used;
  for (const LogicalTensor& tensor : describe(model_)) {
    const Place place = place_of(tensor, model_);
    const auto found = entries_.find(place.name);
    if (found == entries_.end())
      throw InputError("{}: the weights lack '{}', which config.json calls for", folder.string(), place.name);
    const auto& [file, stored] = found->second;
    if (!stored->is_floating()) {
      throw InputError("{}: '{}' is {}; weights must be F32, F16 or BF16", file->path().string(), place.name,
                       printable(stored->dtype));
    }
    if (stored->shape != place.shape(tensor)) {
      throw InputError("{}: '{}' has shape {}, but config.json calls for {}", file->path().string(),
                       place.name, stored->shape, place.shape(tensor));
    }
    used.insert(place.name);
  }
  for (const auto& [name, entry] : entries_) {
    const bool is_old_buffer = name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
                               name.ends_with("rotary_emb.inv_freq");
    if (!used.contains(name) && !is_old_buffer) {
      throw InputError("{}: '{}' has no place in the model that config.json describes",
                       entry.file->path().string(), printable(name));
    }
  }
}

void PretrainedWeights::read(const LogicalTensor& tensor, const Box& box, float* out) const {
  const Place place = place_of(tensor, model_);
  const auto& [file, stored] = entries_.at(place.name);
  const int64_t stored_cols = stored->shape.back();
  for (int64_t row = box.rows.begin; row < box.rows.end; ++row, out += box.cols.size()) {
    if (place.transposed) {
      stored->read(box.cols.begin * stored_cols + place.part * tensor.rows + row, stored_cols,
                   box.cols.size(), out);
    } else {
      stored->read(row * stored_cols + place.part * tensor.cols + box.cols.begin, 1, box.cols.size(), out);
    }
  }
  file->file().release_pages();
}

uint64_t PretrainedWeights::fingerprint() const {
  uint64_t hash = 0;
  for (const SafetensorsFile& file : files_) hash = tlcoord::fingerprint(file.file().bytes(), hash);
  return hash;
}

bool has_pretrained_weights(const fs::path& folder) {
  if (!path_exists(folder / "model.safetensors") && !path_exists(folder / "model.safetensors.index.json"))
    return false;
  return std::ranges::all_of(weight_files(folder),
                             [&](const std::string& name) { return path_exists(folder / name); });
}

// The metadata comes first, so this also knows a file that has been cut short.
bool is_our_export(const fs::path& path) {
  const std::string mark = fmt::format(R"("{}":"tlcoord")", kExporterKey);
  return path_exists(path) && File::open_to_read(path).read_at(0, 256).find(mark) != std::string::npos;
}

void write_pretrained_weights(const fs::path& path, const v1::Architecture& model,
                              const TensorSource& source) {
  const std::vector<LogicalTensor> table = describe(model);
  std::vector<SafetensorsEntry> entries;
  for (const LogicalTensor& tensor : table) {
    const Place place = place_of(tensor, model);
    const std::string name =
        place.name.starts_with("lm_head") ? place.name : std::string(prefix_of(model)) + place.name;
    if (place.part == 0) entries.push_back({name, place.shape(tensor)});
  }
  const SafetensorsMetadata metadata = {{"format", "pt"}, {kExporterKey, "tlcoord"}};
  File file = File::create(path);
  file.write(safetensors_prefix(entries, metadata));

  std::vector<float> joined;  // the parts of one stored tensor follow each other in the table
  std::vector<float> turned;
  for (const LogicalTensor& tensor : table) {
    const Place place = place_of(tensor, model);
    const int64_t elements = tensor.rows * tensor.cols;
    joined.resize(place.parts * elements);
    source(tensor, tensor.whole(), &joined[place.part * elements]);
    if (place.part + 1 < place.parts) continue;
    if (place.transposed) {
      const int64_t rows = place.parts * tensor.rows;
      turned.resize(joined.size());
      for (int64_t top = 0; top < rows; top += kTransposeRows) {
        for (int64_t col = 0; col < tensor.cols; ++col) {
          for (int64_t row = top; row < std::min(rows, top + kTransposeRows); ++row)
            turned[col * rows + row] = joined[row * tensor.cols + col];
        }
      }
      joined.swap(turned);
    }
    file.write(bytes_of(joined.data(), joined.size()));
  }
  file.sync();
}

}  // namespace tlcoord
