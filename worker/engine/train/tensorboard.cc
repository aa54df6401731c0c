#include "worker/engine/train/tensorboard.h"

#include <algorithm>
#include <bit>
#include <boost/crc.hpp>
#include <cstring>
#include <ctime>
#include <map>
#include <utility>
#include <vector>

#include "common/output/event_files.h"
#include "common/spec/output_names.h"
#include "proto/tensorboard.proto.h"

namespace tlcoord {
namespace {

using Event = v1::TensorBoardEvent;

constexpr size_t kMostPendingBytes = 16 << 20;
constexpr size_t kMaxLineBytes = 64 << 10;

// The tags are those of Transformers' Trainer, so that its runs and ours share charts.
const std::vector<std::pair<const char*, const char*>> kTrainingTags = {
    {"loss", "train/loss"},
    {"grad_norm", "train/grad_norm"},
    {"lr", "train/learning_rate"},
    {"epoch", "train/epoch"},
    {"tokens", "train/num_input_tokens_seen"},
    {"tokens_per_second", "train/tokens_per_second"},
    {"step_seconds", "train/step_seconds"},
    {"aux_loss", "train/aux_loss"},
    {"max_expert_load", "train/max_expert_load"},
    {"min_expert_load", "train/min_expert_load"}};

// A record is its content's length in 8 bytes and then the content. A masked CRC-32C follows each of the two.
constexpr size_t kHeaderBytes = sizeof(uint64_t) + sizeof(uint32_t);

std::string with_checksum(std::string_view bytes) {
  boost::crc_optimal<32, 0x1EDC6F41, 0xFFFFFFFF, 0xFFFFFFFF, true, true> crc;
  crc.process_bytes(bytes.data(), bytes.size());
  const uint32_t masked = std::rotr(static_cast<uint32_t>(crc.checksum()), 15) + 0xA282EAD8;
  return std::string(bytes).append(bytes_of(&masked, 1));
}

std::string record_of(std::string_view content) {
  const uint64_t length = content.size();
  return with_checksum(bytes_of(&length, 1)) + with_checksum(content);
}

// The size of the record that `bytes` starts with, or 0 if that is cut short or damaged.
size_t read_record(std::string_view bytes, Event& event) {
  if (bytes.size() < kHeaderBytes) return 0;
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), sizeof(length));
  const std::string_view content = bytes.substr(kHeaderBytes, length);
  const std::string record = record_of(content);
  const bool is_whole =
      bytes.starts_with(record) && event.ParseFromArray(content.data(), static_cast<int>(content.size()));
  return is_whole ? record.size() : 0;
}

// Removes the events after `last_step`. Returns the last step that is left, or 0.
int64_t cut_back(const fs::path& path, int64_t last_step) {
  File file(path, O_RDWR);
  const std::string bytes = file.read_at(0, file.size());
  size_t end = 0;
  int64_t kept_step = 0;
  Event event;
  while (const size_t size = read_record(std::string_view(bytes).substr(end), event)) {
    if (event.step() > last_step) break;
    if (event.has_summary()) kept_step = event.step();
    end += size;
  }
  if (end < bytes.size()) file.truncate(static_cast<int64_t>(end));
  return kept_step;
}

double number_in(const Json& line, const char* key) {
  const Json& value = member(line, key);
  return value.is_number() ? value.get<double>() : 0;
}

int64_t step_in(const Json& line) {
  const Json& step = member(line, "step");
  return step.is_number_integer() ? step.get<int64_t>() : 0;
}

std::string record_for(const Json& line, bool with_training) {
  Event event;
  event.set_wall_time(number_in(line, "time"));
  event.set_step(step_in(line));
  const auto add = [&](const std::string& tag, const Json& value) {
    if (!value.is_number()) return;
    Event::Scalar& scalar = *event.mutable_summary()->add_scalars();
    scalar.set_tag(tag);
    scalar.set_value(value.get<float>());
  };
  if (with_training) {
    for (const auto& [key, tag] : kTrainingTags) add(tag, member(line, key));
  }
  add("eval/loss", member(line, "validation_loss"));
  for (const auto& [name, loss] : member(line, "validation_losses").items())
    add(fmt::format("eval/{}_loss", name), loss);
  return event.has_summary() ? record_of(event.SerializeAsString()) : "";
}

// The records of the steps from `first` to `last`, each from its last line in metrics.jsonl.
std::string records_from_metrics(const fs::path& path, int64_t first, int64_t last) {
  if (first > last || !path_exists(path)) return "";
  const MappedFile file(path);
  std::map<int64_t, std::string> by_step;
  for (std::string_view rest = file.bytes(); !rest.empty();) {
    const std::string_view text = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(rest.size(), text.size() + 1));
    const Json line =
        Json::parse(text.substr(0, kMaxLineBytes), nullptr, false);  // the user may edit the file
    if (const int64_t step = step_in(line); step >= first && step <= last)
      by_step[step] = record_for(line, true);
  }
  std::string records;
  for (const auto& entry : by_step) records += entry.second;
  return records;
}

std::string start_of_file(int64_t first_new_step) {
  Event version;
  version.set_wall_time(static_cast<double>(std::time(nullptr)));
  Event start = version;
  version.set_file_version("brain.Event:2");
  start.set_step(first_new_step);
  start.mutable_session_log()->set_status(1);
  return record_of(version.SerializeAsString()) + record_of(start.SerializeAsString());
}

}  // namespace

TensorBoardLog::TensorBoardLog(fs::path output, int64_t steps_done, Notify warn)
    : output_(std::move(output)), steps_done_(steps_done), warn_(std::move(warn)) {
  try_to_write();
}

void TensorBoardLog::add(const Json& line) {
  if (has_given_up_) return;
  pending_ += record_for(line, step_in(line) > steps_done_);
  try_to_write();
}

void TensorBoardLog::try_to_write() {
  try {
    if (!has_taken_over_) take_over();
    write_pending();
  } catch (const InputError& error) {
    if (!std::exchange(has_warned_, true))
      warn_(fmt::format("warning: TensorBoard's files will lag behind until they can be written: {}",
                        error.what()));
    has_given_up_ = pending_.size() > kMostPendingBytes;  // the next attempt catches up
    if (has_given_up_) pending_.clear();
  }
}

void TensorBoardLog::take_over() {
  const fs::path folder = output_ / kTensorBoardName;
  std::vector<std::string> names = list_event_files(folder);
  int64_t kept_step = 0;
  for (; kept_step == 0 && !names.empty(); names.pop_back())
    kept_step = cut_back(folder / names.back(), steps_done_);
  pending_.insert(0, records_from_metrics(output_ / kMetricsName, kept_step + 1, steps_done_));
  first_new_step_ = kept_step + 1;
  has_taken_over_ = true;
}

// After a partial write, the same bytes go to the same place again.
void TensorBoardLog::write_pending() {
  if (pending_.empty()) return;
  if (!file_) {
    const fs::path folder = output_ / kTensorBoardName;
    make_folders(folder);
    file_.emplace(folder / next_event_file(folder), O_WRONLY | O_CREAT | O_EXCL);
    pending_.insert(0, start_of_file(first_new_step_));
  }
  file_->write_at(written_bytes_, pending_);
  written_bytes_ += std::ssize(pending_);
  pending_.clear();
}

}  // namespace tlcoord
