#include "common/plan/tensors.h"

#include <fmt/core.h>

#include <cmath>

namespace tlcoord {
namespace {

using Part = LogicalTensor::Part;
using Split = LogicalTensor::Split;

// Appends the tensors of one part of the model.
struct PartWriter {
  std::vector<LogicalTensor>& table;
  Part part;
  int layer = 0;

  LogicalTensor& vector(std::string_view name, int64_t length, Split split) const {
    return table.emplace_back(LogicalTensor{
        .name = part == Part::kLayer ? fmt::format("layers.{}.{}", layer, name) : std::string(name),
        .cols = length,
        .part = part,
        .layer = layer,
        .split = split});
  }

  LogicalTensor& matrix(std::string_view name, int64_t rows, int64_t cols, Split split,
                        double deviation) const {
    LogicalTensor& tensor = vector(name, cols, split);
    tensor.rows = rows;
    tensor.is_matrix = true;
    tensor.initial_deviation = deviation;
    return tensor;
  }

  LogicalTensor& vocabulary(std::string_view name, const v1::Architecture& model) const {
    LogicalTensor& tensor =
        matrix(name, model.vocabulary(), model.width(), Split::kRows, model.initializer_range());
    tensor.is_vocabulary = true;
    return tensor;
  }

  void norm(const std::string& name, int64_t width) const {
    vector(name + ".weight", width, Split::kNone).initial_mean = 1;
    vector(name + ".bias", width, Split::kNone);
  }
};

void describe_layer(const v1::Architecture& model, const PartWriter& add) {
  const int64_t width = model.width();
  const double deviation = model.initializer_range();
  // GPT-2 shrinks the projections that write to the residual stream by their number.
  const double residual_deviation = deviation / std::sqrt(2.0 * model.layers());

  add.norm("attention_norm", width);
  for (const std::string name : {"query", "key", "value"}) {
    add.matrix(name + ".weight", width, width, Split::kRows, deviation).joins_previous = name != "query";
  }
  for (const std::string name : {"query", "key", "value"}) {
    add.vector(name + ".bias", width, Split::kCols).joins_previous = name != "query";
  }
  add.matrix("attention_out.weight", width, width, Split::kCols, residual_deviation);
  add.vector("attention_out.bias", width, Split::kNone);

  add.norm("mlp_norm", width);
  add.matrix("up.weight", model.mlp_width(), width, Split::kRows, deviation);
  add.vector("up.bias", model.mlp_width(), Split::kCols);
  add.matrix("down.weight", width, model.mlp_width(), Split::kCols, residual_deviation);
  add.vector("down.bias", width, Split::kNone);
}

}  // namespace

std::vector<LogicalTensor> describe(const v1::Architecture& model) {
  std::vector<LogicalTensor> table;
  const double deviation = model.initializer_range();

  const PartWriter embedding{table, Part::kEmbedding};
  embedding.vocabulary("tokens.weight", model).also_in_head = model.tied_embeddings();
  embedding.matrix("positions.weight", model.positions(), model.width(), Split::kNone, deviation);

  for (int layer = 0; layer < model.layers(); ++layer) describe_layer(model, {table, Part::kLayer, layer});

  const PartWriter head{table, Part::kHead};
  head.norm("final_norm", model.width());
  if (!model.tied_embeddings()) head.vocabulary("head.weight", model);
  return table;
}

int64_t parameter_count(const v1::Architecture& model) {
  int64_t count = 0;
  for (const LogicalTensor& tensor : describe(model)) count += tensor.rows * tensor.cols;
  return count;
}

}  // namespace tlcoord
