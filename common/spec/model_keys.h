#pragma once

#include "common/spec/section.h"
#include "proto/forward.h"

// The job file's `model`, `lora` and `export` sections.
namespace tlcoord {

void read_model(const Field& field, const fs::path& folder, v1::ModelSource& model);
void read_lora(const Field& field, v1::Job& job);
void read_export(const Field& field, v1::ExportOptions& options);

// Low where all weights of a pretrained model are trained, since a higher rate erases what it has learnt.
double default_learning_rate(const v1::Job& job);

}  // namespace tlcoord
