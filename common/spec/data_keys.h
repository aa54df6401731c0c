#pragma once

#include "common/spec/section.h"
#include "proto/forward.h"

// The job file's `data` section.
namespace tlcoord {

inline constexpr std::string_view kDataFiles = "a file, a glob or a list of them";

// All but the lists of files, which depend on the task.
void read_data_options(const Section& section, const fs::path& folder, v1::Data& data);

// data.train, and data.validation or data.validation_split.
void read_training_data(const Section& section, const fs::path& folder, v1::Data& data);
void read_validation_data(const Field& field, const fs::path& folder, v1::Data& data);

// Empty, or a real day as YYYY-MM-DD.
void check_chat_date(const char* key, const std::string& date);

}  // namespace tlcoord
