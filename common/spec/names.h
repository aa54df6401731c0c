#pragma once

#include <array>

// What a job file calls each choice, by its number in job.proto.
namespace tlcoord {

inline constexpr std::array kScheduleNames = {"1f1b", "gpipe", "interleaved", "round_robin", "zero_bubble"};
inline constexpr std::array kAxisNames = {"dp", "tp", "pp"};
inline constexpr std::array kStrategyNames = {"auto", "basic", "standard", "aggressive", "extreme"};
inline constexpr std::array kOffloadNames = {"none", "cpu", "disk"};
inline constexpr std::array kSyncNames = {"all_reduce", "reduce_scatter", "all_gather"};
inline constexpr std::array kAlgorithmNames = {"adaptive", "ring", "tree", "hierarchical"};
inline constexpr std::array kDeviceNames = {"auto", "cpu", "cuda"};
inline constexpr std::array kPrecisionNames = {"auto", "fp32", "bf16"};
inline constexpr std::array kFormatNames = {"auto",  "text", "uint16",   "uint32",
                                            "jsonl", "llmc", "megatron", "json"};
inline constexpr std::array kRateScheduleNames = {"constant", "cosine", "linear"};
inline constexpr std::array kCodecNames = {"none", "bf16", "quantize", "top_k", "power_sgd"};

}  // namespace tlcoord
