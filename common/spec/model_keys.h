#pragma once

#include <string>

#include "common/spec/section.h"
#include "proto/forward.h"

// The job file's `model`, `lora` and `export` sections.
namespace tlcoord {

void read_model(const Field& field, const fs::path& folder, v1::ModelSource& model);
void read_lora(const Field& field, v1::Job& job);
void read_export(const Field& field, v1::ExportOptions& options);

// Low where all weights of a pretrained model are trained, since a higher rate erases what it has learnt.
double default_learning_rate(const v1::Job& job);

// Whether the text has the form of a model's id on the Hub: NAME or OWNER/NAME.
bool is_hub_id(const std::string& text);
// Throws a JobError for a model.name or model.revision that the Hub cannot have.
void check_hub_keys(const v1::ModelSource& model);

// The same on every node: NAME@COMMIT for a model on the Hub, else its path. Empty for random weights.
std::string model_identity(const v1::ModelSource& model);

}  // namespace tlcoord
