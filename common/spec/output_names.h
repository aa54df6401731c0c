#pragma once

// The files that jobs write in their output folder.
namespace tlcoord {

inline constexpr const char* kModelName = "model";
inline constexpr const char* kAdapterName = "adapter";
inline constexpr const char* kBestName = "best";
inline constexpr const char* kMetricsName = "metrics.jsonl";
inline constexpr const char* kEvaluationName = "evaluation.json";
inline constexpr const char* kTraceName = "trace.json";
inline constexpr const char* kTensorBoardName = "tensorboard";
inline constexpr const char* kCollectivesName = "collectives.json";
inline constexpr const char* kRunRecordName = ".run.json";
inline constexpr const char* kCompletionsName = "completions.jsonl";
inline constexpr const char* kCompletionsSettingsName = ".completions.json";

}  // namespace tlcoord
