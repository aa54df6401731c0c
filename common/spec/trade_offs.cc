#include "common/spec/trade_offs.h"

#include <set>

#include "common/base/text.h"
#include "common/base/units.h"
#include "common/spec/gpu_models.h"
#include "common/spec/job_check.h"
#include "common/spec/job_schema.h"
#include "common/spec/names.h"
#include "common/spec/range_check.h"
#include "proto/job.proto.h"
#include "proto/job/communication.proto.h"
#include "proto/job/hardware.proto.h"
#include "proto/job/memory.proto.h"
#include "proto/job/parallel.proto.h"
#include "proto/job/resources.proto.h"
#include "proto/job/train.proto.h"

namespace tlcoord {
namespace {

constexpr int kDefaultBits = 8;
constexpr double kDefaultRatio = 0.01;
constexpr int kDefaultRank = 8;
constexpr int kMostSamples = 1 << 24;
constexpr int64_t kMostBytes = int64_t{1} << 53;

void check_order(const google::protobuf::RepeatedField<int>& order) {
  std::multiset<int> named(order.begin(), order.end());
  if (!named.contains(v1::MESH_AXIS_CP)) named.insert(v1::MESH_AXIS_CP);
  if (named == std::multiset<int>{v1::MESH_AXIS_DP, v1::MESH_AXIS_TP, v1::MESH_AXIS_PP, v1::MESH_AXIS_CP})
    return;
  throw JobError(
      "parallel.order",
      "parallel.order must name dp, tp and pp once each, and may name cp, such as [dp, pp, cp, tp]");
}

void check_zero(const v1::Job& job) {
  const v1::Parallel& parallel = job.parallel();
  check_number("parallel.zero", parallel.zero(), parallel.zero() >= 0 && parallel.zero() <= 3,
               "0, 1, 2, 3 or auto");
  check_range("parallel.zero_group", parallel.zero_group(), 0, kMaxWorldSize);
  if (!task_of(job).trains) return;
  const v1::Communication& communication = job.communication();
  if (parallel.zero() >= 1 && communication.sync() == v1::SYNC_ALL_GATHER) {
    throw JobError(
        "parallel.zero",
        "parallel.zero {} reduce-scatters the gradients, and communication.sync is all_gather; remove one",
        parallel.zero());
  }
  if (communication.compression().type() == v1::CODEC_NONE) return;
  if (parallel.zero() >= 2) {
    throw JobError(
        "parallel.zero",
        "communication.compression needs a step's whole gradient, which parallel.zero {} never holds; "
        "use zero 0 or 1, or no compression",
        parallel.zero());
  }
  if (parallel.zero_group() != 0)
    throw JobError(
        "parallel.zero_group",
        "communication.compression works among all replicas, and not with parallel.zero_group; remove one");
}

void check_compression(const v1::Compression& compression) {
  const auto matters = [&](v1::Codec codec, double value) {
    return compression.type() == codec || value != 0;
  };
  if (const int bits = compression.bits(); matters(v1::CODEC_QUANTIZE, bits))
    check_number("communication.compression.bits", bits, bits == 1 || bits == 8, "8 or 1");
  if (const double ratio = compression.ratio(); matters(v1::CODEC_TOP_K, ratio))
    check_number("communication.compression.ratio", ratio, ratio > 0 && ratio <= 1, "above 0 and at most 1");
  if (matters(v1::CODEC_POWER_SGD, compression.rank()))
    check_range("communication.compression.rank", compression.rank(), 1, 256);
}

void check_dynamic_batching(const v1::Train& train) {
  const v1::DynamicBatching& batching = train.dynamic_batching();
  if (!batching.enabled()) return;
  const int least = batching.min_micro_batch_size();
  const int most = batching.max_micro_batch_size() != 0 ? batching.max_micro_batch_size() : kMostSamples;
  check_range("train.dynamic_batching.every", batching.every(), 1, 1'000'000);
  check_range("train.dynamic_batching.max_micro_batch_size", most, 1, kMostSamples);
  check_range("train.dynamic_batching.min_micro_batch_size", least, 1, most);
  if (const int first = train.micro_batch_size(); first != 0)
    check_number("train.micro_batch_size", first, least <= first && first <= most,
                 fmt::format("within train.dynamic_batching's bounds, {} to {}", least, most));
}

// In bytes a second. "400Gb", "400gbps" and "400 Gbit/s" are in bits; "50GB" and "50gb" are in bytes.
int64_t read_bandwidth(const Field& field) {
  if (!field) return 0;
  constexpr int64_t kLeastBytes = 100'000;  // less has surely lost its unit
  std::string text = field.text();
  const auto strip = [&](std::string_view end) {
    const bool is_there = text.ends_with(end);
    if (is_there) text.resize(text.size() - end.size());
    return is_there;
  };
  const bool is_bits = text.ends_with("bps") || text.find("bit") != std::string::npos ||
                       std::ranges::any_of(std::array{"Kb", "Mb", "Gb", "Tb"}, [&](const char* unit) {
                         return text.find(unit) != std::string::npos;
                       });
  if (!strip("/s")) strip("ps");
  strip("it");
  const int64_t bytes = parse_size(trim(text)).value_or(0) / (is_bits ? 8 : 1);
  if (bytes < kLeastBytes) field.expected("a rate with its unit, such as 50GB/s or 400Gb/s");
  return bytes;
}

void check_hardware(const v1::Job& job) {
  const v1::Hardware& hardware = job.hardware();
  if (!hardware.gpu().empty() && find_gpu_model(hardware.gpu()) == nullptr) {
    throw JobError("hardware.gpu",
                   "hardware.gpu is '{}'; choose from {}, or leave it out and give hardware.teraflops and "
                   "resources.max_memory_per_device, which is its memory less about 3 GiB",
                   printable(hardware.gpu().substr(0, 80)), list_gpu_models());
  }
  if (!hardware.gpu().empty() && job.resources().device() == v1::DEVICE_CPU)
    throw JobError("hardware.gpu", "hardware.gpu names a GPU, and resources.device is cpu; remove one");
  const double teraflops = hardware.teraflops();
  check_number("hardware.teraflops", teraflops, teraflops == 0 || (teraflops >= 1e-6 && teraflops <= 1e6),
               "from 1e-6 to 1e6");
  check_range("hardware.memory_bandwidth", hardware.memory_bytes_per_second(), 0, kMostBytes, " bytes");
  check_range("hardware.link_bandwidth", hardware.link_bytes_per_second(), 0, kMostBytes, " bytes");
  check_range("hardware.network_bandwidth", hardware.network_bytes_per_second(), 0, kMostBytes, " bytes");
}

}  // namespace

void read_parallel(const Field& field, v1::Parallel& parallel) {
  parallel.set_is_auto(field && !field.or_auto());
  if (field.or_auto() && field.node()->kind != YamlNode::Kind::kMap)
    field.expected("auto, or a section with keys such as 'dp'");
  const Section section = job_section(field.or_auto());
  parallel.set_dp(section["dp"].positive_or_zero_if_missing());
  parallel.set_tp(section["tp"].int32(1));
  parallel.set_pp(section["pp"].int32(1));
  if (const int cp = section["cp"].positive_or_zero_if_missing(); cp > 1) parallel.set_cp(cp);
  if (section["ep"] && !section["ep"].or_auto())
    section["ep"].expected("a number; 'parallel: auto' chooses it with the whole layout");
  if (const int ep = section["ep"].positive_or_zero_if_missing(); ep > 1) parallel.set_ep(ep);
  if (const Field zero = section["zero"].or_auto())
    parallel.set_zero(zero.choice({"0", "1", "2", "3", "auto"}));
  parallel.set_zero_group(section["zero_group"].positive_or_zero_if_missing());
  if (const Field is_on = section["sequence_parallel"].or_auto())
    parallel.set_sequence_parallel(is_on.boolean(false));
  parallel.set_schedule(section["schedule"].choice<v1::Schedule>());
  if (const int count = section["virtual_stages"].positive_or_zero_if_missing();
      count != kDefaultVirtualStages)
    parallel.set_virtual_stages(count);
  const std::string order = join(section["order"].texts(), " ");
  if (!section["order"] || order == "dp pp tp" || order == "dp pp cp tp") return;
  for (const Field& axis : section["order"].items()) parallel.add_order(axis.choice<v1::MeshAxis>());
  check_order(parallel.order());
}

void read_memory(const Field& field, v1::MemoryOptions& memory) {
  const Section section = job_section(field);
  if (const std::string word = to_lower(section["strategy"].text());
      word == "none" || word == "selective" || word == "full") {
    section["strategy"].expected(
        "basic (no activation checkpointing), standard (selective), aggressive (full), extreme (full, with "
        "activation offload) or auto");
  }
  memory.set_strategy(section["strategy"].choice<v1::MemoryStrategy>());
  memory.set_gradient_checkpointing(section["gradient_checkpointing"].boolean(false));
  if (section["offload"]) memory.set_offload(section["offload"].choice<v1::Offload>());
}

void read_compression(const Field& field, v1::Compression& compression) {
  const Section section = job_section(field);
  const auto type = section["type"].choice<v1::Codec>();
  compression.set_type(type);
  compression.set_drops_errors(!section["error_feedback"].boolean(true));
  compression.set_bits(section["bits"].int32(type == v1::CODEC_QUANTIZE ? kDefaultBits : 0));
  compression.set_ratio(section["ratio"].number(type == v1::CODEC_TOP_K ? kDefaultRatio : 0));
  compression.set_rank(section["rank"].int32(type == v1::CODEC_POWER_SGD ? kDefaultRank : 0));
}

void read_dynamic_batching(const Field& field, v1::DynamicBatching& batching) {
  const Section section = job_section(field);
  batching.set_enabled(section["enabled"].boolean(false));
  batching.set_min_micro_batch_size(section["min_micro_batch_size"].int32(1));
  batching.set_max_micro_batch_size(section["max_micro_batch_size"].or_auto().positive_or_zero_if_missing());
  batching.set_every(section["every"].integer(kDefaultTuningSteps));
}

void read_hardware(const Field& field, v1::Hardware& hardware) {
  const Section section = job_section(field);
  hardware.set_gpu(section["gpu"].text());
  hardware.set_teraflops(section["teraflops"].number(0));
  if (section["teraflops"] && hardware.teraflops() == 0) section["teraflops"].expected("above 0");
  hardware.set_memory_bytes_per_second(read_bandwidth(section["memory_bandwidth"]));
  hardware.set_link_bytes_per_second(read_bandwidth(section["link_bandwidth"]));
  hardware.set_network_bytes_per_second(read_bandwidth(section["network_bandwidth"]));
}

void check_trade_offs(const v1::Job& job) {
  check_range("parallel.virtual_stages", job.parallel().virtual_stages(), 0, 64);
  if (!job.parallel().order().empty()) check_order(job.parallel().order());
  if (const int64_t bytes = job.communication().max_chunk_bytes(); bytes != 0)
    check_range("communication.max_chunk_size", bytes, 1024, kMostBytes, " bytes");
  check_compression(job.communication().compression());
  check_zero(job);
  check_dynamic_batching(job.train());
  check_hardware(job);
}

}  // namespace tlcoord
